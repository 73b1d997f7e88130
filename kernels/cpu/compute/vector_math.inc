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

/// exp(x) = 2^exponent * (1 + rest).
struct ExpParts {
  IntVector exponent;
  Vector rest;
};

HWY_INLINE ExpParts exp_parts(Vector x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
  const Vector shifter = all(0x1.8p23F);
  const Vector shifted = hn::MulAdd(x, all(1.44269504F), shifter);
  const Vector n = hn::Sub(shifted, shifter);
  const Vector r = hn::NegMulAdd(n, all(kLog2Low), hn::NegMulAdd(n, all(kLog2High), x));
  const Vector series = polynomial(r, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
  return {hn::Sub(hn::BitCast(Ints(), shifted), hn::BitCast(Ints(), shifter)),
          hn::MulAdd(hn::Mul(r, r), series, r)};
}

/// exp(x), for x up to 89.
HWY_INLINE Vector bounded_exp(Vector x) {
  // What rounds to 0 is not computed: underflow is slow, and a masked softmax is full of it.
  const auto vanishes = hn::Lt(x, all(-104));
  const ExpParts parts = exp_parts(hn::IfThenZeroElse(vanishes, x));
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

/// A polynomial over its last coefficient, by Horner's rule, so that it begins with an addition.
template <const auto& kTerms, std::size_t kFirst = 0>
HWY_INLINE Vector monic(Vector x) {
  constexpr auto kTerm = static_cast<float>(kTerms[kFirst] / kTerms.back());
  if constexpr (kFirst + 2 == kTerms.size()) {
    return hn::Add(x, all(kTerm));
  } else {
    return hn::MulAdd(monic<kTerms, kFirst + 1>(x), x, all(kTerm));
  }
}

/// The standard normal distribution at |x|. Its upper tail is kScale * bell * ratio, and its
/// density kScale * bell * kDensity. The multipliers set the speed, so all constant factors are in
/// kScale.
struct Normal {
  /// Minimax fits with the constant term first: of exp(-r / 2) for |r| up to log(2), with a
  /// relative error of 9.2e-8, and of tail(s) * exp(s^2 / 2) as a quotient, with one of 6.7e-9.
  static constexpr std::array kSeries{1.0,
                                      -0.999999706 / 2,
                                      0.499991481 / 4,
                                      -0.166676376 / 8,
                                      0.0418981206 / 16,
                                      -0.00829029324 / 32};
  static constexpr std::array kAbove{0.5, 0.438577833, 0.183418201, 0.0406871925, 0.0041219929};
  static constexpr std::array kBelow{1.0,         1.67504053, 1.20332123,
                                     0.469946879, 0.10199391, 0.0103321897};
  /// A factor of 2^40 keeps the bell a normal number.
  static constexpr auto kScale =
      static_cast<float>(0x1p-40 * kSeries.back() * kAbove.back() / kBelow.back());
  static constexpr auto kDensity = static_cast<float>(0.3989422804 * kBelow.back() / kAbove.back());

  Vector size;  ///< |x|, up to where the tail rounds to 0.
  Vector bell;
  Vector ratio;
};

HWY_INLINE Normal normal(Vector x) {
  // A NaN may be dropped here.
  const Vector size = hn::Min(hn::Abs(x), all(15));
  // -size^2 / 2 = n log(2) - r / 2. The square in r is not rounded: exp would magnify that error.
  const Vector shifter = all(0x1.8p23F + 40);
  const Vector shifted = hn::MulAdd(hn::Mul(size, size), all(-0.72134752F), shifter);
  const Vector n = hn::Sub(shifted, shifter);
  const Vector r =
      hn::MulAdd(n, all(2 * kLog2Low), hn::MulAdd(size, size, hn::Mul(n, all(2 * kLog2High))));
  const IntVector bell = hn::Add(hn::BitCast(Ints(), monic<Normal::kSeries>(r)),
                                 hn::ShiftLeft<23>(hn::BitCast(Ints(), shifted)));
  return {size, hn::BitCast(Floats(), bell),
          hn::Div(monic<Normal::kAbove>(size), monic<Normal::kBelow>(size))};
}

/// max(x, 0) - |x| * tail(|x|).
HWY_INLINE Vector gelu(Vector x) {
  const Normal at = normal(x);
  return hn::NegMulAdd(hn::Mul(hn::Mul(at.size, at.bell), at.ratio), all(Normal::kScale),
                       hn::IfThenElse(hn::Lt(x, all(0)), all(-0.0F), x));
}

/// tail(|x|) - |x| * density(x) for negative x, and otherwise 1 less that.
HWY_INLINE Vector gelu_slope(Vector x) {
  const Normal at = normal(x);
  const Vector low =
      hn::Mul(hn::Mul(hn::NegMulAdd(at.size, all(Normal::kDensity), at.ratio), at.bell),
              all(Normal::kScale));
  const Vector slope = hn::IfThenElse(hn::Lt(x, all(0)), low, hn::Sub(all(1), low));
  return hn::IfThenElse(hn::Eq(x, x), slope, x);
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
    return gelu(x);
  } else if constexpr (kOp == ElementOp::gelu_grad) {
    return gelu_slope(x);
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
#if HWY_TARGET == HWY_AVX3
  const auto rest = hn::FirstN(Floats(), count - i);
  Vector result = function<kOp>(hn::MaskedLoad(rest, Floats(), floats(1) + i));
  if constexpr (kInputsOf<kOp> == 2) {
    result = hn::Mul(result, hn::MaskedLoad(rest, Floats(), floats(2) + i));
  }
  hn::BlendedStore(result, rest, Floats(), floats(0) + i);
#else
  std::array<std::array<std::byte, kLanes * sizeof(float)>, 3> padded{};
  const std::size_t bytes = (count - i) * sizeof(float);
  for (int k = 1; k <= kInputsOf<kOp>; ++k) std::memcpy(padded[k].data(), floats(k) + i, bytes);
  row<kOp>({padded[0].data(), padded[1].data(), padded[2].data()}, kLanes);
  std::memcpy(floats(0) + i, padded[0].data(), bytes);
#endif
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();
