// Questions about strides, against brute force over the positions.

#include <algorithm>
#include <numeric>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dense/views.h>

#include "kernels/strided.h"

namespace stridemesh::test {
namespace {

using detail::Geometry;
using Values = std::vector<std::int64_t>;

Values positions(const Geometry& g) {
  return positions_of(DenseTensor(Storage(), DType::uint8, g.shape, g.strides, g.offset));
}

/// Mostly row-major, so that the answers are not nearly always no.
Geometry nearly_dense(Random& random) {
  Dims shape;
  for (std::int64_t n = random.between(0, 4); n > 0; --n) shape.push_back(random.between(1, 6));
  Geometry g = Geometry::dense(shape, random.one_in(4) ? MemoryLayout::nhwc : MemoryLayout::nchw);
  const std::int64_t scale = random.one_in(2) ? 1 : random.between(-2, 2);
  for (std::int64_t& stride : g.strides)
    stride = random.one_in(5) ? random.between(-12, 12) : stride * scale;
  g.offset = random.between(0, 9);
  return g;
}

Dims random_factors(Random& random, std::int64_t count) {
  Dims shape;
  for (std::int64_t n = random.between(0, 4); n > 0; --n) {
    shape.push_back(std::gcd(count, random.between(1, 12)));
    count /= shape.back();
  }
  shape.insert(shape.begin() + random.between(0, shape.ndim()), count);
  return shape;
}

TEST(Geometry, TryViewSucceedsExactlyWhenStridesExist) {
  Random random(1);
  int views = 0;
  constexpr int kTrials = 10000;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Geometry g = nearly_dense(random);
    const Values expected = positions(g);
    // The only strides that can work are the distances to each dim's second element.
    Geometry only = Geometry::dense(random_factors(random, g.numel()));
    only.offset = g.offset;
    for (int d = 0; d < only.ndim(); ++d) {
      if (only.shape[d] > 1) only.strides[d] = expected[only.strides[d]] - g.offset;
    }
    const std::optional<Geometry> result = try_view(g, only.shape);
    ASSERT_EQ(result.has_value(), positions(only) == expected)
        << detail::concat(g.shape, " with strides ", g.strides, " as ", only.shape);
    if (!result) continue;
    ASSERT_EQ(result->shape, only.shape);
    ASSERT_EQ(positions(*result), expected);
    ++views;
  }
  EXPECT_GT(views, kTrials / 5);
  EXPECT_LT(views, kTrials * 4 / 5);
}

TEST(Geometry, OverlapAndReachAreExact) {
  Random random(2);
  for (int trial = 0; trial < 10000; ++trial) {
    Geometry g = nearly_dense(random);
    for (std::int64_t& stride : g.strides)
      stride = trial % 2 == 0 ? stride : random.between(-60, 60);
    Values sorted = positions(g);
    std::sort(sorted.begin(), sorted.end());
    ASSERT_EQ(g.overlaps_itself(), std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end())
        << detail::concat(g.shape, " with strides ", g.strides);
    ASSERT_EQ(g.reach("test").begin, sorted.front());
    ASSERT_EQ(g.reach("test").end, sorted.back() + 1);
  }
}

TEST(Geometry, ContiguousMeansConsecutivePositions) {
  Random random(3);
  const auto consecutive = [](const Values& values) {
    return std::adjacent_find(values.begin(), values.end(), [](std::int64_t a, std::int64_t b) {
             return b != a + 1;
           }) == values.end();
  };
  for (int trial = 0; trial < 3000; ++trial) {
    Geometry g = nearly_dense(random);
    ASSERT_EQ(g.is_contiguous(), consecutive(positions(g)));
    const bool channels_last = g.is_contiguous(MemoryLayout::nhwc);
    if (g.ndim() >= 3) {
      for (Dims* dims : {&g.shape, &g.strides})
        std::rotate(dims->begin() + 1, dims->begin() + 2, dims->end());
    }
    ASSERT_EQ(channels_last, consecutive(positions(g)));
  }
}

TEST(Geometry, StridesOfEmptyTensorsDecideNothing) {
  const Geometry g{{3, 0, 5}, {0, -7, 0}, 99};
  EXPECT_TRUE(g.is_contiguous());
  EXPECT_FALSE(g.overlaps_itself());
  EXPECT_EQ(g.reach("test").begin, g.reach("test").end);
  EXPECT_TRUE(try_view(g, {0, 2}).has_value());
}

}  // namespace
}  // namespace stridemesh::test
