// Programs whose result once depended on the number of ranks.

#include <cmath>
#include <complex>

#include "fixtures.h"

namespace stridemesh::test {
namespace {

TEST(AnyRankCount, MergesASteppedSliceOfAnUnevenDim) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({3, 2}, DType::int16), mesh, {Shard(0)});
    const DistTensor rows = x[Slice({}, {}, 2)];
    EXPECT_TRUE(has_value(reshape(rows + 0, {-1}), {4}, {0, 1, 4, 5}));
    const DistTensor dout = distribute(counting({4}, DType::int16), mesh, {Shard(0)});
    EXPECT_TRUE(has_value(reshape_grad(rows, dout, {4}), {2, 2}, iota(4)));
    const DistTensor words = distribute(counting({3}, DType::int16), mesh, {Shard(0)});
    EXPECT_TRUE(has_value(view(clone(words[Slice({}, {}, 2)]), DType::uint8), {4}, {0, 0, 2, 0}));
  });
}

TEST(AnyRankCount, ReshapesTheLastTokenOfAShardedSequence) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({2, 4, 3}), mesh, {Shard(0), Shard(1)});
    const DistTensor last = x[{Slice(), Slice(-1, {})}];
    EXPECT_TRUE(has_value(reshape(last, {3, 2}), {3, 2}, {9, 10, 11, 21, 22, 23}));
    EXPECT_TRUE(clone(last).is_contiguous());
    EXPECT_FALSE(flatten(clone(last)).is_read_only());
  });
}

TEST(AnyRankCount, RoundsANarrowProductOnce) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      const DenseTensor a = to(from_vector(Ints{510, 510}, {1, 2}), dtype);
      const DenseTensor b = to(from_vector(Ints{255, -254}, {2, 1}), dtype);
      const DistTensor product =
          matmul(distribute(a, mesh, {Shard(1)}), distribute(b, mesh, {Shard(0)}));
      EXPECT_EQ(product.dtype(), dtype);
      EXPECT_EQ(values_of(product), Ints{510});
    }
  });
}

TEST(AnyRankCount, KeepsComplexInfinitiesThroughAPartialProduct) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    using Number = std::complex<float>;
    const std::vector<Number> values{{INFINITY, 0}, {2, -INFINITY}, {1, -0.0F}};
    const DistTensor x = distribute(from_vector(values), mesh, {Partial("prod")});
    const std::vector<Number> found = to_vector<Number>(gather(x));
    EXPECT_EQ(found, values);
    EXPECT_TRUE(std::signbit(found[2].imag()));
    EXPECT_TRUE(std::isnan(to_vector<Number>(gather(x * Number(1)))[0].imag()));  // As in NumPy.
  });
}

TEST(AnyRankCount, ReadsStepsDiagonalsAndWindowsOfMergedDims) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor flat = flatten(distribute(counting({2, 3}), mesh, {Shard(1)}));
    const Slice evens({}, {}, 2);
    EXPECT_TRUE(has_value(flat[evens], {3}, {0, 2, 4}));
    EXPECT_TRUE(has_value(unfold(flat, 0, 2, 3), {2, 2}, {0, 1, 3, 4}));
    EXPECT_TRUE(has_value(diagonal(expand(flat, {5, 6}), 1), {5}, iota(5, 1)));
    EXPECT_REFUSED(ValueError, "read-only", flat[evens] = 0);

    const DistTensor dout = distribute(from_vector(Ints{7, 8, 9}), mesh, {Shard(0)});
    const DistTensor grad = slice_grad(flat, dout, 0, evens);
    EXPECT_TRUE(has_value(grad, {6}, {7, 0, 8, 0, 9, 0}));
    EXPECT_TRUE(grad.dist_attr() == flat.dist_attr());
  });
}

/// Each kind of snapshot, of a (5, 3) tensor whose rows are sharded.
std::vector<DistTensor> snapshots_of(const DistTensor& x) {
  const DistTensor rows = reshape(x, {3, 5});
  return {rows,
          view(x, {3, 5}),
          rows[2],
          unfold(rows, 0, 2, 1),
          unfold(x, 0, 2, 1),
          view(flatten(x)[Slice(0, 14)], DType::float64)};
}

TEST(Snapshots, AreRefusedOnEveryRankOnceTheirBaseIsWritten) {
  on_ranks(3, [](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2}, {}, {{0, 1}});  // Rank 2 only follows the program.
    const DistTensor x = ones({5, 3}, mesh, {Shard(0)});
    const DenseTensor ids = zeros({1}, DType::int64);
    const std::vector<std::function<void()>> writes{[&] { x[4] = 2; }, [&] { add_(x, 1); },
                                                    [&] { copy_(x, flip(x, {0})); },
                                                    [&] { index_put_(x, {ids}, 3); }};
    for (const auto& write : writes) {
      const std::vector<DistTensor> snapshots = snapshots_of(x);
      const DistTensor kept = clone(snapshots.front());
      write();
      gather(kept);
      for (const DistTensor& y : snapshots) {
        EXPECT_REFUSED(ValueError, "[gather] the tensor of shape", gather(y));
        EXPECT_REFUSED(ValueError, "[add] the tensor of shape", y + 1);
        EXPECT_REFUSED(ValueError, "written since", sum(y));
        EXPECT_REFUSED(ValueError, "written since", clone(flip(y, {0})));
        EXPECT_REFUSED(ValueError, "written since", gather(flatten(transpose(y))));
        EXPECT_REFUSED(ValueError, "written since", index_select(y, 0, ids));
        EXPECT_REFUSED(ValueError, "written since", nonzero(y));
        EXPECT_REFUSED(ValueError, "written since", save_npy(testing::TempDir() + "stale.npy", y));
        EXPECT_REFUSED(ValueError, "written since", y.local());
        EXPECT_EQ(zeros_like(y).shape(), y.shape());
      }
    }
  });
}

TEST(Snapshots, CanBeTheSourceOfAWriteToTheirBase) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({5, 3}), mesh, {Shard(0)});
    add_(x, transpose(reshape(x, {3, 5})));
    EXPECT_EQ(values_of(x[1]), (Ints{4, 10, 16}));
    copy_(x, transpose(reshape(x, {3, 5})));
    EXPECT_EQ(values_of(x[0]), (Ints{0, 16, 18}));
  });
}

}  // namespace
}  // namespace stridemesh::test
