// Part of vector_loops.cpp: the float32 functions of element_math.h on vectors, within a few ulp.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::math {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Vector = hn::Vec<Floats>;
using IntVector = hn::Vec<Ints>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
/// log(2), in a part whose small multiples are exact and the rest.
constexpr float kLog2High = 0.693145751953125F;
constexpr float kLog2Low = 1.42860682030941723e-6F;

HWY_INLINE Vector all(float value) { return hn::Set(Floats(), value); }
HWY_INLINE IntVector all_ints(std::int32_t value) { return hn::Set(Ints(), value); }

/// Unlike Min(), this keeps NaN on every instruction set.
HWY_INLINE Vector at_most(Vector x, float limit) {
  return hn::IfThenElse(hn::Gt(x, all(limit)), all(limit), x);
}

/// The constant term comes first. Terms go in pairs, which halves the chain of dependent steps.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, float constant, float linear, Rest... rest) {
  const Vector pair = hn::MulAdd(x, all(linear), all(constant));
  if constexpr (sizeof...(rest) == 0) {
    return pair;
  } else {
    return hn::MulAdd(polynomial(x, rest...), hn::Mul(x, x), pair);
  }
}

HWY_INLINE Vector power_of_two(IntVector exponent) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::Add(exponent, all_ints(127))));
}

/// exp(x + tiny) = 2^exponent * (1 + rest).
struct ExpParts {
  IntVector exponent;
  Vector rest;
};

HWY_INLINE ExpParts exp_parts(Vector x, Vector tiny = all(0)) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
  const Vector shifter = all(0x1.8p23F);
  const Vector shifted = hn::MulAdd(x, all(1.44269504F), shifter);
  const Vector n = hn::Sub(shifted, shifter);
  const Vector r =
      hn::Add(hn::NegMulAdd(n, all(kLog2High), x), hn::NegMulAdd(n, all(kLog2Low), tiny));
  const Vector series = polynomial(r, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
  return {hn::Sub(hn::BitCast(Ints(), shifted), hn::BitCast(Ints(), shifter)),
          hn::MulAdd(hn::Mul(r, r), series, r)};
}

/// exp(x + tiny), for x up to 89.
HWY_INLINE Vector bounded_exp(Vector x, Vector tiny = all(0)) {
  // What rounds to 0 is not computed: underflow is slow, and a masked softmax is full of it.
  const auto vanishes = hn::Lt(x, all(-104));
  const ExpParts parts = exp_parts(hn::IfThenZeroElse(vanishes, x), tiny);
  // The scale comes in two halves, as the whole may not be a normal number.
  const IntVector half = hn::ShiftRight<1>(parts.exponent);
  const Vector scale = power_of_two(half);
  return hn::IfThenZeroElse(vanishes, hn::Mul(hn::MulAdd(parts.rest, scale, scale),
                                              power_of_two(hn::Sub(parts.exponent, half))));
}

HWY_INLINE Vector log(Vector x) {
  const auto tiny = hn::Lt(x, all(0x1p-126F));
  const auto bits = hn::BitCast(Ints(), hn::IfThenElse(tiny, hn::Mul(x, all(0x1p24F)), x));
  // x = 2^n * (1 + f), with 1 + f between the root of 1/2 and the root of 2.
  const IntVector exponent =
      hn::ShiftRight<23>(hn::Sub(bits, hn::BitCast(Ints(), all(0.70710678F))));
  const Vector f =
      hn::Sub(hn::BitCast(Floats(), hn::Sub(bits, hn::ShiftLeft<23>(exponent))), all(1));
  const Vector n = hn::Sub(hn::ConvertTo(Floats(), exponent), hn::IfThenElseZero(tiny, all(24)));
  // log(1 + f) = 2 atanh(s), whose first term 2 s is f - s f.
  const Vector s = hn::Div(f, hn::Add(f, all(2)));
  const Vector square = hn::Mul(s, s);
  const Vector series = polynomial(square, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9);
  const Vector small = hn::NegMulAdd(s, hn::NegMulAdd(square, series, f), f);
  const Vector usual = hn::MulAdd(n, all(kLog2High), hn::MulAdd(n, all(kLog2Low), small));
  const Vector other = hn::IfThenElse(hn::Eq(x, all(0)), all(-kInfinity),
                                      all(std::numeric_limits<float>::quiet_NaN()));
  return hn::IfThenElse(hn::Gt(x, all(0)), hn::IfThenElse(hn::Eq(x, all(kInfinity)), x, usual),
                        other);
}

HWY_INLINE Vector tanh(Vector x) {
  const Vector size = at_most(hn::Abs(x), 10);
  const ExpParts parts = exp_parts(hn::Add(size, size));
  const Vector scale = power_of_two(parts.exponent);
  const Vector exp_less_one = hn::MulAdd(parts.rest, scale, hn::Sub(scale, all(1)));
  return hn::CopySign(hn::Div(exp_less_one, hn::Add(exp_less_one, all(2))), x);
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector small = bounded_exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, all(0)), small, all(1)), hn::Add(small, all(1)));
}

HWY_INLINE Vector damped(Vector x, Vector weight) {
  return hn::Mul(hn::IfThenElse(hn::Eq(weight, all(0)), hn::CopySign(all(1), x), x), weight);
}

struct Normal {
  Vector bell;  ///< exp(-x^2 / 2).
  Vector cdf;
};

HWY_INLINE Normal normal(Vector x) {
  const Vector size = at_most(hn::Abs(x), 15);
  const Vector half = hn::Mul(size, all(-0.5F));
  const Vector exponent = hn::Mul(half, size);
  // exp would magnify the rounding of its argument up to a hundred times.
  const Vector bell = bounded_exp(exponent, hn::MulSub(half, size, exponent));
  // A minimax fit of cdf(-size) / bell / t for sizes up to 15, with a relative error of 1.2e-8.
  const Vector t = hn::Div(all(4), hn::Add(size, all(4)));
  const Vector ratio =
      polynomial(t, 0.0997449905F, 0.0995463356F, 0.0950896814F, 0.0739022866F, 0.0813686773F,
                 0.0222106893F, 0.0173878632F, 0.0596905351F, -0.0661179945F, 0.017176941F);
  const Vector tail = hn::Mul(hn::Mul(ratio, t), bell);
  return {bell, hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail))};
}

/// A `*_grad` gives the slope, without the factor dout.
template <ElementOp kOp>
HWY_INLINE Vector function(Vector x) {
  if constexpr (kOp == ElementOp::exp) {
    return bounded_exp(at_most(x, 89));
  } else if constexpr (kOp == ElementOp::log) {
    return log(x);
  } else if constexpr (kOp == ElementOp::tanh) {
    return tanh(x);
  } else if constexpr (kOp == ElementOp::sigmoid) {
    return sigmoid(x);
  } else if constexpr (kOp == ElementOp::silu) {
    return damped(x, sigmoid(x));
  } else if constexpr (kOp == ElementOp::gelu) {
    return damped(x, normal(x).cdf);
  } else if constexpr (kOp == ElementOp::gelu_grad) {
    const Normal at = normal(x);
    return hn::MulAdd(damped(x, at.bell), all(0.39894228F), at.cdf);
  } else {
    static_assert(kOp == ElementOp::silu_grad);
    const Vector small = bounded_exp(hn::Neg(hn::Abs(x)));
    const Vector large = hn::Div(all(1), hn::Add(small, all(1)));
    const Vector lesser = hn::Mul(small, large);
    return hn::Add(hn::IfThenElse(hn::Lt(x, all(0)), lesser, large),
                   damped(x, hn::Mul(lesser, large)));
  }
}

template <ElementOp kOp>
void row(const Pointers& rows, std::int64_t count) {
  constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
  const Pointers at = rows;
  const auto floats = [&](int k) { return reinterpret_cast<float*>(at[k]); };
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Vector result = function<kOp>(hn::LoadU(Floats(), floats(1) + i));
    if constexpr (kInputsOf<kOp> == 2) result = hn::Mul(result, hn::LoadU(Floats(), floats(2) + i));
    hn::StoreU(result, Floats(), floats(0) + i);
  }
  if (i == count) return;
  // The last elements fill a vector too, so that no result depends on where a row ends.
  std::array<std::array<std::byte, kLanes * sizeof(float)>, 3> padded{};
  const std::size_t bytes = (count - i) * sizeof(float);
  for (int k = 1; k <= kInputsOf<kOp>; ++k) std::memcpy(padded[k].data(), floats(k) + i, bytes);
  row<kOp>({padded[0].data(), padded[1].data(), padded[2].data()}, kLanes);
  std::memcpy(floats(0) + i, padded[0].data(), bytes);
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();
