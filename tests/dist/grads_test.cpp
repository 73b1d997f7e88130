// The gradients that the random chains of view_property_test.cpp do not reach.

#include "fixtures.h"

namespace stridemesh::test {
namespace {

/// Checks <forward(x), y> = <x, grad(y)> for every unit x at once: each element of the gradient is
/// the sum of y over the places where that element shows.
template <class Forward, class Grad>
void expect_adjoint(const ProcessMesh& mesh, const Placements& placements, const DenseTensor& ids,
                    Forward forward, Grad grad) {
  const auto numbers = [](const DenseTensor& t) {
    return to_vector<std::int64_t>(is_complex(t.dtype()) ? as_real(t) : t);
  };
  const DenseTensor shown = forward(ids);
  const Ints places = numbers(shown);
  const Ints y = Random(1).values(std::ssize(places), 1, 9);
  Ints expected(numbers(ids).size(), 0);
  for (std::size_t i = 0; i < y.size(); ++i) expected[places[i]] += y[i];

  const DenseTensor dout = empty(shown.shape(), shown.dtype(), mesh.context().device());
  const DenseTensor parts = is_complex(dout.dtype()) ? as_real(dout) : dout;
  copy_(parts, from_vector(y, parts.shape()));
  EXPECT_EQ(numbers(grad(ids, dout)), expected);

  const DistTensor x = distribute(ids, mesh, placements);
  const DistTensor sharded = grad(x, distribute(dout, mesh, {Shard(-1)}));
  EXPECT_EQ(numbers(gather(sharded)), expected);
  EXPECT_TRUE(sharded.dist_attr() == x.dist_attr());
  EXPECT_EQ(sharded.dtype(), x.dtype());
}

#define EXPECT_ADJOINT(placement, ids, name, ...)                                           \
  {                                                                                         \
    SCOPED_TRACE(#name);                                                                    \
    expect_adjoint(                                                                         \
        mesh, {placement}, ids, [](auto x) { return name(x __VA_OPT__(, ) __VA_ARGS__); },  \
        [](auto x, auto dout) { return name##_grad(x, dout __VA_OPT__(, ) __VA_ARGS__); }); \
  }

TEST(Gradients, OfTheOtherViewsPassTheAdjointIdentity) {
  on_mesh(
      {2},
      [](const ProcessMesh& mesh) {
        const DenseTensor ids = counting({5, 3, 2}, DType::float32);
        EXPECT_ADJOINT(Shard(0), ids, narrow, 0, 1, 3);
        EXPECT_ADJOINT(Shard(0), ids, slice, 0, Slice({}, {}, -2));
        EXPECT_ADJOINT(Shard(1), ids, flip, Dims({0, 1}));
        EXPECT_ADJOINT(Shard(1), ids, transpose, 0, 1);
        EXPECT_ADJOINT(Shard(1), ids, transpose);
        EXPECT_ADJOINT(Shard(1), ids, flatten, 0, 1);
        EXPECT_ADJOINT(Shard(0), ids, view, Dims({5, 6}));
        EXPECT_ADJOINT(Shard(0), unsqueeze(ids, 0), squeeze);
        EXPECT_ADJOINT(Shard(1), ids, as_complex);
        EXPECT_ADJOINT(Shard(1), as_complex(ids), as_real);
        EXPECT_ADJOINT(Shard(1), as_complex(ids), real);
        EXPECT_ADJOINT(Shard(1), as_complex(ids), imag);
        EXPECT_ADJOINT(Replicate(), ids, as_strided, Dims({4, 3, 5, 2}), Dims({2, -3, 1, 0}), 9);
      },
      on_test_device());
}

TEST(Gradients, OfWindowsAddUpAcrossRanks) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = empty({5}, mesh, {Shard(0)});
    const DistTensor ones = full({3, 3}, 1, mesh, {Shard(0, {3, 0})});
    const DistTensor grad = unfold_grad(x, ones, 0, 3, 1);
    EXPECT_EQ(total(mesh.context(), mesh.context().stats().bytes_sent), 2 * 4);
    EXPECT_EQ(values_of(grad), (Ints{1, 2, 3, 2, 1}));
    EXPECT_REFUSED(ValueError, "dout has shape (3, 3)", unfold_grad(x, ones, 0, 2, 1));
  });
}

TEST(Gradients, OfWindowsAreRoundedOnceWhereverTheShardsEnd) {
  const auto check = [](const ProcessMesh& mesh) {
    Random random(3);
    for (int i = 0; i < 40; ++i) {
      // Shards may be empty, or shorter than a window or a step.
      const Ints sizes{random.between(0, 9), random.between(0, 3), random.between(0, 9),
                       random.between(2, 20)};
      const std::int64_t length = sizes[0] + sizes[1] + sizes[2] + sizes[3];
      const std::int64_t size = random.between(1, length);
      const std::int64_t step = random.between(1, i % 2 == 0 ? 2 : 9);
      const std::int64_t count = (length - size) / step + 1;
      // bfloat16 has these terms, but few of their sums.
      const Ints terms = random.values(count * 2 * size, 129, 255);
      Ints sums(length * 2);
      for (std::int64_t t = 0; t < std::ssize(terms); ++t) {
        sums[(t / (2 * size) * step + t % size) * 2 + t / size % 2] += terms[t];
      }
      const DType dtype = i % 4 == 3 ? DType::int32 : DType::bfloat16;
      const DenseTensor whole =
          to(from_vector(terms, {count, 2, size}), i % 5 == 4 ? DType::float32 : dtype);
      const DistTensor x =
          empty({length, 2}, mesh, {i % 8 == 6 ? Shard(1) : Shard(0, sizes)}, dtype);
      const DistTensor grad =
          unfold_grad(x, distribute(whole, mesh, {Shard(i % 3)}), 0, size, step);
      EXPECT_EQ(values_of(grad), to_vector<std::int64_t>(to(from_vector(sums), dtype))) << i;
      EXPECT_TRUE(grad.dist_attr() == x.dist_attr());
    }
  };
  on_mesh({4}, check);
  on_mesh({4}, check, on_test_device());
}

TEST(Gradients, GiveReplicasTheSameBitsInAnyRankOrder) {
  on_ranks(6, [](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2, 3}, {}, {{0, 1, 2, 5, 4, 3}});
    const DistTensor x = empty({6}, mesh, {Replicate(), Shard(0, {1, 1, 4})});
    const DistTensor dout = zeros({3, 4}, mesh, {Replicate(), Shard(0)});
    // The terms of element 2. Its owner starts from the last, and the order of the others shows.
    diagonal(flip(dout, {1}), 1) = from_vector<float>({-1, 1e-10, 1});
    EXPECT_EQ(item(unfold_grad(x, dout, 0, 4, 1)[2])->to<float>(), 1e-10F);
  });
}

TEST(Gradients, SumNarrowFloatsInFloat32) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    // In bfloat16, 256 + 1 is 256.
    const DistTensor dout = full({6}, 0, mesh, {Shard(0)}, DType::bfloat16);
    dout[Slice()] = from_vector(Ints{256, 0, 1, 1, 0, 0});
    const DistTensor x = empty({1}, mesh, {Replicate()}, DType::bfloat16);
    EXPECT_EQ(values_of(expand_grad(x, dout, {6})), Ints{258});
  });
}

TEST(Gradients, OfAsStridedSkipTheRestOfTheStorage) {
  const DenseTensor x = expand(counting({8})[Slice(2, 5)], {2, 3});
  const DenseTensor grad = as_strided_grad(x, counting({4}), {4}, {1}, 3);
  EXPECT_EQ(to_vector<std::int64_t>(grad), (Ints{0, 0, 1, 0, 0, 0}));
}

TEST(Gradients, OfJoinsSplitsAndWrites) {
  on_mesh(
      {2},
      [](const ProcessMesh& mesh) {
        const DistTensor x = empty({3, 2}, mesh, {Shard(0)});
        const DistTensor row = empty({1, 2}, mesh, {Shard(1)}, DType::float16);
        const DistTensor dout = distribute(counting({4, 2}, DType::float32), mesh, {Shard(1)});
        const DistTensor top = dout[Slice(0, 3)];

        const std::vector<DistTensor> joined = cat_grad(std::vector{x, row}, dout);
        EXPECT_TRUE(has_value(joined[0], {3, 2}, iota(6)));
        EXPECT_TRUE(has_value(joined[1], {1, 2}, {6, 7}));
        EXPECT_EQ(joined[1].dtype(), DType::float16);
        EXPECT_EQ(values_of(stack_grad(std::vector{x[0], x[2]}, dout[Slice(2, 4)], 1)[1]),
                  (Ints{5, 7}));
        EXPECT_EQ(values_of(split_grad(x, split(top, 2))), iota(6));
        EXPECT_EQ(values_of(unbind_grad(x, unbind(top, 1), 1)), iota(6));

        const auto [dx, drow] = setitem_grad(x, top, {Slice(1, {})}, row);
        EXPECT_TRUE(has_value(dx, {3, 2}, {0, 1, 0, 0, 0, 0}));
        EXPECT_TRUE(has_value(drow, {1, 2}, {6, 8}));
      },
      on_test_device());
}

}  // namespace
}  // namespace stridemesh::test
