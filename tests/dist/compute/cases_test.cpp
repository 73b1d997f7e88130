// Known faults of sharded arithmetic, what each op may move, and what it refuses.

#include <cmath>

#include <stridemesh/testing/matchers.h>

#include "../fixtures.h"
#include "support/test_device.h"

namespace stridemesh::test {
namespace {

using Doubles = std::vector<double>;

template <class T>
DistTensor sharded(const std::vector<T>& values, const ProcessMesh& mesh,
                   const Dims& shape = {-1}) {
  return distribute(from_vector(values, shape), mesh, {Shard(0)});
}

Doubles doubles_of(const DistTensor& x) { return to_vector<double>(gather(x)); }

std::int64_t bytes_moved_by(const Context& ctx, const std::function<void()>& ops) {
  ctx.reset_stats();
  ops();
  return total(ctx, ctx.stats().bytes_sent);
}

TEST(Compute, ReductionsCarryCountsIndicesAndNaN) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DistTensor powers = pow(2.0, arange(7, mesh, {Shard(0)}, DType::float64));
    EXPECT_DOUBLE_EQ(doubles_of(mean(powers))[0], 127.0 / 7);
    EXPECT_EQ(values_of(argmax(sharded<int>({1, 0, 0, 9, 9, 2, 9}, mesh))), Ints{3});
    const DistTensor gaps = sharded<float>({9, 1, 2, 3, NAN, 5, NAN}, mesh);
    EXPECT_TRUE(std::isnan(doubles_of(amax(gaps))[0]) && std::isnan(doubles_of(amin(gaps))[0]));
    EXPECT_EQ(values_of(argmax(gaps)), Ints{4});
    EXPECT_EQ(values_of(argmin(gaps)), Ints{4});
    // A shard's sum is too large for float16, but the total is not.
    const DistTensor large = sharded<float>({6e4, 6e4, -6e4, -6e4, 1, 2}, mesh);
    EXPECT_EQ(values_of(sum(to(large, DType::float16))), Ints{3});
  });
  on_mesh({4}, [](const ProcessMesh& mesh) {
    const DistTensor x = sharded<float>({3, 5}, mesh);
    EXPECT_EQ(doubles_of(mean(x)), Doubles{4});
    EXPECT_EQ(values_of(prod(x)), Ints{15});
    EXPECT_EQ(values_of(amax(-x)), Ints{-3});
    EXPECT_EQ(values_of(argmax(x - INFINITY)), Ints{0});
    EXPECT_EQ(values_of(all(x)), Ints{1});
  });
}

TEST(Compute, ReducesWhatTheTransportCannot) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = sharded<std::int16_t>({30000, -5, 255, 10000, 7, 1}, mesh, {2, 3});
    EXPECT_EQ(values_of(amax(x, 0)), (Ints{30000, 7, 255}));
    EXPECT_EQ(values_of(sum(x, 0)), (Ints{40000, 2, 256}));
    const DistTensor wraps = from_local(select(x.local(), 0, 0), mesh, {Partial()});
    EXPECT_EQ(values_of(sum(wraps)), Ints{40000 - 65536 + 2 + 256});
  });
}

TEST(Compute, PartialIsReducedUnlessTheOpCommutesWithIt) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({3, 4}, DType::float32), mesh, {Shard(0)});
    const DistTensor p = sum(x, 0);
    EXPECT_EQ(values_of(p + 5), (Ints{17, 20, 23, 26}));
    EXPECT_EQ(values_of(p * p), (Ints{144, 225, 324, 441}));
    EXPECT_EQ(values_of(amax(p)), Ints{21});
    EXPECT_EQ(values_of(36 / p), (Ints{3, 2, 2, 1}));
    EXPECT_EQ(doubles_of(p * INFINITY), Doubles(4, INFINITY));
    EXPECT_EQ(doubles_of(p / 0), Doubles(4, INFINITY));

    std::vector<DistTensor> free;
    {
      const NoCommunication guard(mesh.context());
      free = {p + p,
              p - 2 * p,
              -p / 3,
              sum(p),
              mean(p),
              add_(clone(p), p),
              maximum(amax(x, 0), 9),
              amin(minimum(amin(x, 0), amin(x - 1, 0))),
              prod(prod(x + 1, 0)[Slice(0, 2)])};
    }
    const std::vector<Ints> expected{{24, 30, 36, 42},
                                     {-12, -15, -18, -21},
                                     {-4, -5, -6, -7},
                                     {66},
                                     {16},
                                     {24, 30, 36, 42},
                                     {9, 9, 10, 11},
                                     {-1},
                                     {5400}};
    for (std::size_t i = 0; i < free.size(); ++i) EXPECT_EQ(values_of(free[i]), expected[i]) << i;

    p += 1;
    EXPECT_EQ(values_of(p), (Ints{13, 16, 19, 22}));
    p[Ellipsis()] = 1;
    EXPECT_EQ(values_of(p), Ints(4, 1));
  });
}

TEST(Compute, WritesReachTheBaseAndInputsAreReadFirst) {
  for (const int ranks : {1, 3}) {
    on_mesh({ranks}, [](const ProcessMesh& mesh) {
      const DistTensor x = arange(8, mesh, {Shard(0)});
      const DistTensor v = x[Slice(1, 7, 2)];
      v += 100;
      x[3] = -1;
      EXPECT_EQ(values_of(x), (Ints{0, 101, 2, -1, 4, 105, 6, 7}));
      EXPECT_EQ(values_of(v), (Ints{101, -1, 105}));

      const DistTensor y = pow(2, arange(7, mesh, {Shard(0)}));
      y[Slice(1, {})] += y[Slice({}, -1)];
      EXPECT_EQ(values_of(y), (Ints{1, 3, 6, 12, 24, 48, 96}));
      y -= y[1];
      y *= flip(y, {0});
      EXPECT_EQ(values_of(y), (Ints{-186, 0, 63, 81, 63, 0, -186}));
      EXPECT_REFUSED(ValueError, "[add_]", expand(y, {2, 7}) += 1);
      EXPECT_REFUSED(ValueError, "clone()", y[from_vector(Ints{1})] += 1);
    });
  }
}

TEST(Compute, EmptyInputsGiveInitialisedResults) {
  const auto check = [](const ProcessMesh& mesh) {
    const DistTensor x = zeros({3, 0, 5}, mesh, {Shard(0)});
    EXPECT_TRUE(has_value(sum(x, 1), {3, 5}, Ints(15, 0)));
    EXPECT_TRUE(has_value(prod(x, {1, 2}), {3}, Ints(3, 1)));
    EXPECT_TRUE(has_value(matmul(transpose(x, 1, 2), x), {3, 5, 5}, Ints(75, 0)));
    EXPECT_TRUE(has_value(softmax(x, 1), {3, 0, 5}, {}));
    EXPECT_TRUE(std::isnan(doubles_of(mean(x))[0]));
    EXPECT_REFUSED(ValueError, "[amax] there are no elements", amax(x, 1));
    EXPECT_REFUSED(ValueError, "[argmin] there are no elements", argmin(x));
    EXPECT_REFUSED(ValueError, "[reshape]", reshape(x, {0, -1}));
  };
  on_mesh({2}, check, on_test_device());
}

TEST(Compute, MovesOnlyWhatItMust) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Context& ctx = mesh.context();
    const DistTensor replicated = ones({7, 50}, mesh, {Replicate()});
    const DistTensor columns = ones({7, 50}, mesh, {Shard(1)});
    const DistTensor weight = ones({50, 8}, mesh, {Shard(1)});
    {
      const NoCommunication guard(ctx);
      EXPECT_EQ((replicated + columns).dist_attr(), columns.dist_attr());
      EXPECT_EQ(matmul(replicated, weight).dist_attr(), DistAttr(mesh, {7, 8}, {Shard(1)}));
      EXPECT_EQ(matmul(replicated, transpose(columns)).dist_attr(),
                DistAttr(mesh, {7, 7}, {Partial()}));
      EXPECT_REFUSED(ValueError, "[add_]", replicated += columns);
      EXPECT_REFUSED(ValueError, "[softmax]", softmax(columns, 1));
    }
    // One number for each row, all-reduced.
    constexpr std::int64_t kStatistic = std::int64_t{2} * (3 - 1) * 7 * sizeof(float);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { softmax(columns, 1); }), 2 * kStatistic);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { log_softmax(columns, 1); }), 2 * kStatistic);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { layer_norm(columns, {50}); }), 2 * kStatistic);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { cross_entropy(columns, arange(7), Reduction::none); }),
              3 * kStatistic);
    // The smaller operand moves, and a row held by one rank does not strand a large result.
    const DistTensor rows = ones({7, 50}, mesh, {Shard(0)});
    EXPECT_EQ((rows[0] + columns).dist_attr(), columns.dist_attr());
    EXPECT_EQ((rows[0] + replicated).dist_attr(), replicated.dist_attr());
  });
}

TEST(Compute, Float16OverflowsOnlyWhereOneRankWould) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DistTensor a = to(sharded<float>({20, 20, 1}, mesh), DType::float16);
    const DistTensor b = to(sharded<float>({20, -20, 1}, mesh), DType::float16);
    EXPECT_EQ(values_of(matmul(a, b) * 1024), Ints{1024});
    const DistTensor scale = full({}, 65536, mesh, {Replicate()});
    EXPECT_EQ(doubles_of(b / scale * scale), (Doubles{20, -20, 1}));
    EXPECT_EQ((b / scale).dtype(), DType::float16);
  });
}

TEST(Compute, TheCheapestOperandMovesAndOnlyOnce) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Context& ctx = mesh.context();
    constexpr std::int64_t kFloat = sizeof(float);
    constexpr std::int64_t kUnsharded = kFloat * 9 * 9;
    const DistTensor rows = ones({9, 9}, mesh, {Shard(0)});
    const DistTensor columns = ones({9, 9}, mesh, {Shard(1)});
    const DistTensor partial_values = ones({9, 9}, mesh, {Partial()});
    // A sharded weight is gathered, where a Partial result would be larger.
    const DistTensor weight = ones({9, 30}, mesh, {Shard(0)});
    EXPECT_EQ(bytes_moved_by(ctx, [&] { relu(matmul(rows, weight)); }), 2 * weight.nbytes());
    EXPECT_EQ(bytes_moved_by(ctx,
                             [&] {
                               mul(expand(narrow(rows, 1, 0, 1), {9, 9}), columns);
                             }),
              kFloat * 2 * 9);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { gelu_grad(rows, partial_values); }), 2 * kUnsharded);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { mul_grad(columns, rows, columns); }), 2 * kUnsharded / 3);
    EXPECT_EQ(bytes_moved_by(ctx, [&] { sub_(add_(partial_values, rows), ones({9})); }), 0);
    EXPECT_EQ(values_of(partial_values), Ints(81, 1));
    EXPECT_EQ((narrow(columns, 1, 0, 1) * ones({1, 5})).dist_attr(),
              DistAttr(mesh, {9, 5}, {Replicate()}));
  });
}

TEST(Compute, OneSeedGivesOneTensorInEveryLayout) {
  for_each_seed(60, [](const Context& ctx, Random& random) {
    const Ints shape = random_shape(random);
    const RandomLayout layout(random, ctx.world_size(), shape, ReduceOp::sum);
    const ProcessMesh mesh = mesh_of(ctx, layout);
    const DType dtype = random.one_in(2) ? DType::float32 : DType::bfloat16;
    const Dims flat{product(shape)};
    const auto equals_dense = [&](const DenseTensor& x) { return equals_tensor(view(x, shape)); };
    EXPECT_THAT(rand(shape, 7, mesh, layout.placements, dtype),
                equals_dense(rand(flat, 7, dtype, ctx.device())));
    EXPECT_THAT(randn(shape, 7, mesh, layout.placements, dtype),
                equals_dense(randn(flat, 7, dtype, ctx.device())));

    const RandomLayout line(random, ctx.world_size(), {5}, ReduceOp::max);
    EXPECT_TRUE(
        has_value(arange(11, -2, -3, mesh_of(ctx, line), line.placements), {5}, {11, 8, 5, 2, -1}));
  });
}

TEST(Compute, RefusesBadOperandsOnEveryRankBeforeDataMoves) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const Context& ctx = mesh.context();
    const DistTensor x = ones({4, 6}, mesh, {Partial()});
    const DistTensor ids = arange(3, 7, 1, mesh, {Shard(0)});
    const DistTensor far = ones({4, 6}, ProcessMesh(ctx, {2}, {}, std::vector{0, 2}), {Shard(0)});
    test_device();
    const bool is_on_host = ctx.device().is_cpu();
    const DistTensor moved = to(x, is_on_host ? DeviceType::custom : DeviceType::cpu);
    const DistTensor bytes = to(ids, DType::uint16);
    ctx.reset_stats();
    EXPECT_REFUSED(ValueError, "[add] the shapes (4, 6) and (4,) do not broadcast", x + ids);
    EXPECT_REFUSED(ValueError, "[mul] an operand of shape (4, 6) is on mesh", x * far);
    EXPECT_REFUSED(ValueError, "move it with to()", x - moved);
    EXPECT_REFUSED(ValueError, "[matmul] an operand", matmul(x, transpose(far)));
    EXPECT_REFUSED(ValueError, "[matmul] cannot multiply shapes (4, 6) and (4, 6)", matmul(x, x));
    EXPECT_REFUSED(TypeError, "[matmul] the operands must have one dtype", matmul(ids, x));
    EXPECT_REFUSED(TypeError, "[bitwise_and] there is no kernel for float32", x & x);
    EXPECT_REFUSED(TypeError, "[add] there is no arithmetic on uint16", bytes + 1);
    EXPECT_REFUSED(TypeError, "[softmax] there is no kernel for int64", softmax(ids, 0));
    EXPECT_REFUSED(TypeError, "[div_] a result of float32 does not fit", ids /= 2);
    EXPECT_REFUSED(ValueError, "[add_] a result of shape (4, 6)", x[0] += x);
    EXPECT_REFUSED(IndexError, "[sum]", sum(x, 2));
    EXPECT_REFUSED(ValueError, "[layer_norm] shape (4, 6)", layer_norm(x, {4}));
    EXPECT_REFUSED(ValueError, "[gelu_grad]", gelu_grad(x, x[0]));
    EXPECT_REFUSED(IndexError, "[softmax_grad]", softmax_grad(x, x, 5));
    EXPECT_EQ(ctx.stats().bytes_sent, 0);
    // Only the rank with the last row sees this one.
    EXPECT_REFUSED(IndexError, "[cross_entropy] the target 6 is out of range for 6 classes",
                   cross_entropy(reshard(x, {Shard(0)}), ids));
    EXPECT_EQ(values_of(sum(x)), Ints{24});
  });
}

}  // namespace
}  // namespace stridemesh::test
