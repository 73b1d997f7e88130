// Part of vector_loops.cpp: the ScoreLoops of attention.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::scores {

#if STRIDEMESH_HAS_VECTORS
namespace hn = hwy::HWY_NAMESPACE;
using math::all;
using math::Floats;
using math::Vector;

constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
static_assert(kScoreLanes % kLanes == 0);

/// exp(x) for x up to 0. A weight that is no normal number becomes 0, as those can slow BLAS down.
HWY_INLINE Vector weight_of(Vector x) {
  const auto vanishes = hn::Lt(x, all(-87));
  const math::ExpParts parts = math::exp_parts(hn::IfThenZeroElse(vanishes, x));
  const Vector scale = math::power_of_two(parts.exponent);
  return hn::IfThenZeroElse(vanishes, hn::MulAdd(parts.rest, scale, scale));
}

/// Replaces a vector of scores by their weights, and returns those.
HWY_INLINE Vector weigh(float* scores, Vector largest) {
  const Vector weight = weight_of(hn::Sub(hn::LoadU(Floats(), scores), largest));
  hn::StoreU(weight, Floats(), scores);
  return weight;
}

float weights(float* row, std::int64_t count, float& largest) {
  Vector most = all(largest);
  // Vectors go in pairs, which halves the chains of dependent steps. AVX-512 may have one left.
  const std::int64_t paired = count - count % (2 * kLanes);
  for (std::int64_t j = 0; j < paired; j += 2 * kLanes) {
    most =
        hn::Max(most, hn::Max(hn::LoadU(Floats(), row + j), hn::LoadU(Floats(), row + j + kLanes)));
  }
  if (paired < count) most = hn::Max(most, hn::LoadU(Floats(), row + paired));
  most = hn::MaxOfLanes(Floats(), most);
  largest = hn::GetLane(most);
  Vector total = all(0);
  for (std::int64_t j = 0; j < paired; j += 2 * kLanes) {
    total = hn::Add(total, hn::Add(weigh(row + j, most), weigh(row + j + kLanes, most)));
  }
  if (paired < count) total = hn::Add(total, weigh(row + paired, most));
  return hn::GetLane(hn::SumOfLanes(Floats(), total));
}

void gradients(float* row, float* drow, std::int64_t count, float largest, float total,
               float delta) {
  const Vector share = all(1 / total);
  for (std::int64_t j = 0; j < count; j += kLanes) {
    const Vector weight =
        hn::Mul(weight_of(hn::Sub(hn::LoadU(Floats(), row + j), all(largest))), share);
    hn::StoreU(weight, Floats(), row + j);
    hn::StoreU(hn::Mul(weight, hn::Sub(hn::LoadU(Floats(), drow + j), all(delta))), Floats(),
               drow + j);
  }
}
#else
float weights(float* row, std::int64_t count, float& largest) {
  for (std::int64_t j = 0; j < count; ++j) largest = std::max(largest, row[j]);
  float total = 0;
  for (std::int64_t j = 0; j < count; ++j) total += row[j] = std::exp(row[j] - largest);
  return total;
}

void gradients(float* row, float* drow, std::int64_t count, float largest, float total,
               float delta) {
  for (std::int64_t j = 0; j < count; ++j) {
    row[j] = std::exp(row[j] - largest) / total;
    drow[j] = row[j] * (drow[j] - delta);
  }
}
#endif

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::scores
HWY_AFTER_NAMESPACE();
