// argmax and argmin. Over a sharded dim the ranks first find the best value. Of those that hold it,
// or a NaN, the one with the lowest index then wins.

#include <algorithm>
#include <array>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh::detail {
namespace {

const char* search_name(const OpArgs& args) { return args.flag("largest") ? "argmax" : "argmin"; }

OpRule search_rule(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  OpRule rule = ReducedDims(args.name, x.shape(), args.dims(1)).rule(DType::int64, args.flag(2));
  args.for_each_tensor([&](std::size_t place, const AnyTensor& other) {
    if (place > 0) rule.labels.push_back(broadcast_labels(other.shape(), x.shape()));
  });
  rule.reduce = ReduceOp::min;
  rule.device_kernel = &device_kernel(search_name(args), x.device().type, x.dtype());
  return rule;
}

/// From row-major places among the `dims` of this rank's shard to those in the whole tensor.
DenseTensor global_places(const KernelArgs& local, const Dims& dims, DenseTensor places) {
  const UncheckedIndices in_range;
  const std::vector<DenseTensor> positions = local.input_list("positions");
  DenseTensor global = zeros_like(places);
  std::int64_t unit = 1;
  for (int k = dims.ndim() - 1; k >= 0; --k) {
    const std::int64_t size = positions[k].numel();
    global += unit * embedding(flatten(positions[k]), remainder(places, size));
    places = floor_divide(places, size);
    unit *= local.args.tensor(0).shape()[dims[k]];
  }
  return global;
}

void run_search(const KernelArgs& local) {
  const DenseTensor& x = *local.inputs[0];
  if (local.output().numel() == 0) return;
  const ReducedDims over(local.args.name, x.shape(), local.args.dims(1));
  const bool has_one_dim = over.dims().size() == 1;
  const Dims kept = over.result_shape(true);
  const DenseTensor values = empty(has_one_dim ? kept : Dims{1}, x.dtype(), x.device());
  DenseTensor places = empty(values.shape(), DType::int64, x.device());
  local.rule.device_kernel->function(std::array{values, places, has_one_dim ? x : reshape(x, {-1})},
                                     std::array{Scalar(has_one_dim ? over.dims()[0] : 0)});
  if (local.args.has("best")) {
    places = where((values == local.input("best")) | ne(values, values),
                   global_places(local, over.dims(), places), INT64_MAX);
  }
  copy_(local.output(), view(places, local.output().shape()));
}

const OpDef& search_in_shards = define_builtin({
    .name = "_search",
    .params = {{"x"},
               {"dim", ArgType::dims},
               {"keepdim", ArgType::flag},
               {"largest", ArgType::flag},
               {"positions", ArgType::tensors},
               {"best", ArgType::tensor, kOptional}},
    .rule = search_rule,
    .kernels = {on_any_device(run_search)},
});

OpResults search(const OpArgs& args, bool largest) {
  const GradMode off(false);
  check_kind(args.name, args.tensor(0).dtype(), kOrdered);
  const ReducedDims over(args.name, args.tensor(0).shape(), args.dims(1));
  over.check_not_empty();
  const AnyTensor x = settled(args.name, args.tensor(0));
  std::vector<AnyTensor> positions;
  std::optional<AnyTensor> best;
  const auto is_sharded = [&](std::int64_t d) {
    return x.type().is_sharded(x, static_cast<int>(d));
  };
  if (std::any_of(over.dims().begin(), over.dims().end(), is_sharded)) {
    best = over.statistic(x, largest ? ReduceOp::max : ReduceOp::min);
    for (const std::int64_t d : over.dims()) {
      positions.push_back(x.type().positions(x, static_cast<int>(d)));
    }
  }
  return {settled(args.name, run_as(args.name, search_in_shards, x, over.dims(), args.flag(2),
                                    largest, positions, best))};
}

const OpDef& define_search(const char* name, bool largest, const char* doc) {
  return define_builtin({
      .name = name,
      .doc = doc,
      .params = {{"x"}, {"dim", ArgType::integer, kOptional}, {"keepdim", ArgType::flag, false}},
      .composite = [largest](const OpArgs& args) { return search(args, largest); },
      .samples =
          [] {
            return OpSamples{{sample({3, 5})}, {id_sample({3, 7}, 3), 1, true}};
          },
      .traits = {.is_method = true},
  });
}

}  // namespace

const OpDef& kArgmaxOp = define_search("argmax", true, R"(
Returns the index of the largest element. Of equal ones it takes the first, and NaN beats all.
dim: The dim to search. With None, the index counts the elements of the flattened `x`.
Like: amax
Returns: A tensor of int64 without `dim`, unless `keepdim` is set.
Communicates: Over a sharded dim, a value and an index for each result.
>>> sm.argmax([[1, 7, 7], [4, 2, 0]], 1).numpy()
array([1, 0]))");
const OpDef& kArgminOp = define_search("argmin", false, R"(
Returns the index of the smallest element. Of equal ones it takes the first, and NaN beats all.
Like: argmax
>>> sm.argmin([[1, 7, 7], [4, 2, 0]], 1).numpy()
array([0, 2]))");

}  // namespace stridemesh::detail
