#include <algorithm>

#include <stridemesh/dist/tensor/dist_access.h>

#include "fixtures.h"
#include "random_views.h"

namespace stridemesh::test {
namespace {

using detail::concat;
using detail::join;
using detail::may_share_memory;

std::optional<ReduceOp> sometimes_partial(Random& random) {
  return random.one_in(5) ? std::optional(ReduceOp::sum) : std::nullopt;
}

/// A chain of views, applied on the mesh, on one rank and by the oracle.
struct Chain {
  Ints shape;
  RandomLayout layout;
  Ints values = iota(product(shape));
  DistTensor base;
  DenseTensor lone_base = counting(shape, DType::int32);
  DistTensor x = base;
  DenseTensor lone = lone_base;
  Picked picked = positions_in(shape);
  std::string text;

  Chain(const Context& ctx, Random& random)
      : shape(random_shape(random)),
        layout(random, ctx.world_size(), shape, sometimes_partial(random)),
        base(tensor_with(ctx, layout, shape, values, DType::int32)) {}

  std::string command(const std::string& more = "") const {
    return concat("stridemesh run -n ", layout.ranks.size(), " --shape \"", join(shape, "x"),
                  "\" --dtype int32 --mesh ", join(layout.mesh_shape, "x"), " --placements \"",
                  layout.placements, "\" --view \"", text, more, "\"");
  }

  void apply(const ViewStep& step) {
    SCOPED_TRACE(command(step.text));
    const Context& ctx = x.context();
    const DistTensor before = x;
    ctx.reset_stats();
    x = step.dist.forward(x);
    const DenseTensor lone_before = std::exchange(lone, step.dense.forward(lone));
    picked = step.result;
    text += step.text;

    const auto& splits = detail::DistAccess::layout(before).splits;
    const bool was_striped = std::any_of(
        splits.begin(), splits.end(), [](const detail::Split& split) { return split.period > 0; });
    const bool may_copy = step.kind == ViewStep::kReshapes || step.kind == ViewStep::kUnfolds ||
                          step.kind == ViewStep::kClones || (was_striped && x.is_read_only());
    const bool aliases = x.local().storage().data() == before.local().storage().data();
    if (!may_copy && x.has_local()) {
      EXPECT_TRUE(aliases);
    }
    if (!may_copy || step.kind == ViewStep::kClones || (aliases && x.has_local())) {
      EXPECT_EQ(ctx.stats().bytes_sent + ctx.stats().bytes_received, 0);
    }
    const bool lone_aliases = lone.storage().data() == lone_before.storage().data();
    if (!may_copy || !lone_aliases) {
      EXPECT_EQ(x.is_read_only(), lone_aliases && before.is_read_only());
    }
    EXPECT_TRUE(has_value(x, picked.shape, values_at(picked, values)));
  }

  /// A write does what it does on one rank, or is refused and changes nothing.
  void check_write(Random& random) {
    SCOPED_TRACE(command());
    const bool fills = random.one_in(2);
    const Ints written = fills ? Ints(picked.places.size(), -7) : iota(x.numel(), 1000);
    const RandomLayout from(random, x.context().world_size(), picked.shape, std::nullopt);
    const DistTensor source = tensor_with(x.context(), from, picked.shape, written, DType::int64);
    const auto write = [&] { fills ? fill_(x, -7) : copy_(x, source); };
    Ints expected = values;
    if (x.is_read_only()) {
      EXPECT_REFUSED(ValueError, "clone()", write());
    } else if (detail::DenseAccess::geometry(lone).overlaps_itself()) {
      EXPECT_REFUSED(ValueError, "overlaps itself", write());
    } else {
      write();
      EXPECT_TRUE(has_value(x, picked.shape, written));
      for (std::size_t i = 0; may_share_memory(lone, lone_base) && i < written.size(); ++i) {
        expected[picked.places[i]] = written[i];
      }
    }
    EXPECT_TRUE(has_value(base, shape, expected));
  }
};

void check_chain(const Context& ctx, Random& random) {
  Chain chain(ctx, random);
  for (int steps = random.between(1, 6); steps > 0; --steps) {
    chain.apply(random_view(random, chain.picked));
  }
  chain.check_write(random);
}

TEST(RandomViews, MatchTheOracleMoveNothingAndWriteThrough) { for_each_seed(3000, check_chain); }

TEST(RandomViews, NeverTouchDeviceMemoryFromTheHost) {
  for_each_seed(300, check_chain, on_test_device());
}

std::int64_t dot(const Ints& a, const Ints& b) {
  std::int64_t sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b.at(i);
  return sum;
}

/// On the test device, so that a gradient which misses an element shows the poison.
TEST(RandomGradients, PassTheAdjointIdentityAndKeepTheLayout) {
  const auto check = [](const Context& ctx, Random& random) {
    Chain chain(ctx, random);
    for (int steps = random.between(0, 2); steps > 0; --steps) {
      chain.apply(random_view(random, chain.picked));
    }
    const Ints& shape = chain.picked.shape;
    const bool channels_last = shape.size() >= 3 && random.one_in(3);
    const DType dtype = random.one_in(2) ? DType::int32 : DType::float16;
    const DistTensor x =
        contiguous(to(chain.x, dtype), channels_last ? MemoryLayout::nhwc : MemoryLayout::nchw);
    const ViewStep step = random_view(random, positions_in(shape));
    SCOPED_TRACE(chain.command(step.text));
    const Ints y = random.values(std::ssize(step.result.places), -9, 9);
    RandomLayout layout = chain.layout;
    layout.draw_placements(random, step.result.shape, sometimes_partial(random));
    const DistTensor dout =
        tensor_with(ctx, layout, step.result.shape, y, random.one_in(3) ? DType::float32 : dtype);
    const DistTensor grad = step.dist.grad(x, dout);

    Ints expected(product(shape), 0);
    for (std::size_t i = 0; i < y.size(); ++i) expected[step.result.places[i]] += y[i];
    EXPECT_TRUE(has_value(grad, shape, expected));
    EXPECT_TRUE(grad.dist_attr() == x.dist_attr()) << to_string(grad) << to_string(x);
    EXPECT_EQ(grad.dtype(), dtype);
    EXPECT_EQ(grad.memory_layout(), x.memory_layout());
    EXPECT_EQ(grad.local().storage().nbytes(), grad.has_local() ? grad.local().nbytes() : 0);

    const Ints probe = random.values(product(shape), -9, 9);
    const DenseTensor lone = to(to(from_vector(probe, shape), dtype), ctx.device());
    const DenseTensor lone_dout = to(from_vector(y, step.result.shape), ctx.device());
    const Ints lone_grad = to_vector<std::int64_t>(step.dense.grad(lone, lone_dout));
    EXPECT_EQ(lone_grad, expected);
    EXPECT_EQ(dot(to_vector<std::int64_t>(step.dense.forward(lone)), y), dot(probe, lone_grad));
  };
  for_each_seed(1200, check, on_test_device());
}

}  // namespace
}  // namespace stridemesh::test
