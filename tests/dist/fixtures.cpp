#include "fixtures.h"

#include <cstdlib>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>

#include "support/test_device.h"

namespace stridemesh::test {

void on_mesh(const Dims& shape, const std::function<void(const ProcessMesh&)>& body,
             const ThreadOptions& options) {
  on_ranks(
      static_cast<int>(shape.product()), [&](const Context& ctx) { body(ProcessMesh(ctx, shape)); },
      options);
}

void for_each_seed(int seeds, const std::function<void(const Context&, Random&)>& body,
                   const ThreadOptions& options) {
  const char* only = std::getenv("STRIDEMESH_TEST_SEED");
  const char* scale = std::getenv("STRIDEMESH_TEST_SCALE");
  const int first = only != nullptr ? std::stoi(only) : 0;
  const auto run = [&](const Context& ctx) {
    // NCCL ranks that share a GPU take milliseconds for each exchange.
    const int share = ctx.comm_name() == "nccl" ? 100 : (under_mpirun() ? 8 : 1);
    const int count = seeds / share * (scale != nullptr ? std::stoi(scale) : 1);
    for (int seed = first; seed < first + (only != nullptr ? 1 : count); ++seed) {
      SCOPED_TRACE("repeat with STRIDEMESH_TEST_SEED=" + std::to_string(seed));
      Random random(seed);
      try {
        body(ctx, random);
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
        throw;
      }
      if (total(ctx, testing::Test::HasFailure() ? 1 : 0) > 0) return;
    }
  };
  on_ranks(ranks_available(), run, options);
}

ThreadOptions on_test_device() { return {.device = test_device()}; }

DistTensor tensor_with(const Context& context, const RandomLayout& layout, const Ints& shape,
                       const Ints& values, DType dtype) {
  const ProcessMesh mesh = mesh_of(context, layout);
  DistTensor x = distribute(to(from_vector(values, shape), dtype), mesh, layout.placements);
  const auto [partial_value, partial_values] = layout.partial_value_of(context.rank());
  if (x.dist_attr().pending() != ReduceOp::sum || partial_values == 1 || !x.has_local()) return x;
  Ints own = to_vector<std::int64_t>(x.local());
  for (std::int64_t& value : own) value += partial_value == 1 ? partial_values - 1 : -1;
  copy_(x.local(), from_vector(own, x.local().shape()));
  return x;
}

testing::AssertionResult has_value(const DistTensor& x, const Ints& shape, const Ints& values) {
  const DenseTensor gathered = gather(x);
  const auto wrong = [&] { return testing::AssertionFailure() << to_string(x) << " "; };
  if (x.shape() != Dims(shape)) return wrong() << "should have shape " << to_string(Dims(shape));
  const int rank = x.context().rank();
  if (gathered.has_storage() != x.mesh().contains(rank)) return wrong() << "gathers on wrong ranks";
  if (gathered.has_storage() && to_vector<std::int64_t>(gathered) != values) {
    return wrong() << "is " << testing::PrintToString(to_vector<std::int64_t>(gathered)) << ", not "
                   << testing::PrintToString(values);
  }
  if (x.has_local() != x.dist_attr().is_present(rank)) return wrong() << "is wrongly absent";
  if (!x.has_local()) return testing::AssertionSuccess();
  if (x.local().shape() != x.dist_attr().local_shape(rank)) {
    return wrong() << "has the shard " << to_string(x.local());
  }
  if (x.dist_attr().pending()) return testing::AssertionSuccess();

  std::vector<Ints> held(shape.size());
  for (int d = 0; d < x.ndim(); ++d) {
    const IndexSet set = x.dist_attr().held(rank, d);
    for (std::int64_t i = 0; i < shape[d]; ++i) {
      if (set.contains(i)) held[d].push_back(i);
    }
  }
  const Picked shard = positions_in(shape).take(held);
  if (x.local().shape() != Dims(shard.shape) ||
      to_vector<std::int64_t>(x.local()) != values_at(shard, values))
    return wrong() << "has a wrong shard";
  return testing::AssertionSuccess();
}

std::int64_t total(const Context& context, std::int64_t own) {
  std::int64_t sum = 0;
  for (const std::string& text :
       detail::all_gather_bytes(context.state().comm(), "total", std::to_string(own))) {
    sum += std::stoll(text);
  }
  return sum;
}

}  // namespace stridemesh::test
