// Part of vector_loops.cpp: the ScoreLoops of attention.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::scores {

#if STRIDEMESH_HAS_VECTORS
namespace hn = hwy::HWY_NAMESPACE;
using math::all;
using math::Floats;
using math::Vector;

constexpr std::int64_t kLanes = hn::MaxLanes(Floats());

/// exp(x) for x up to 0. A weight that is no normal number becomes 0, as those can slow BLAS down.
HWY_INLINE Vector weight_of(Vector x) {
  const auto vanishes = hn::Lt(x, all(-87));
  const math::ExpParts parts = math::exp_parts(hn::IfThenZeroElse(vanishes, x));
  const Vector scale = math::power_of_two(parts.exponent);
  return hn::IfThenZeroElse(vanishes, hn::MulAdd(parts.rest, scale, scale));
}

float weights(float* row, std::int64_t count, float& largest) {
  Vector most = all(largest);
  for (std::int64_t j = 0; j < count; j += 2 * kLanes) {
    most =
        hn::Max(most, hn::Max(hn::LoadU(Floats(), row + j), hn::LoadU(Floats(), row + j + kLanes)));
  }
  most = hn::MaxOfLanes(Floats(), most);
  largest = hn::GetLane(most);
  Vector total = all(0);
  for (std::int64_t j = 0; j < count; j += 2 * kLanes) {
    const Vector first = weight_of(hn::Sub(hn::LoadU(Floats(), row + j), most));
    const Vector second = weight_of(hn::Sub(hn::LoadU(Floats(), row + j + kLanes), most));
    hn::StoreU(first, Floats(), row + j);
    hn::StoreU(second, Floats(), row + j + kLanes);
    total = hn::Add(total, hn::Add(first, second));
  }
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
