#pragma once

// The one definition of each ElementOp on single elements, for host and device code.
//
// evaluate<op>(inputs...) takes the element types that the op's kinds allow and returns that of
// result_of(). Narrow floats are not among them: a kernel converts them to ComputeType first.
// Where a formula would multiply infinity by 0, as gelu's does, the result is its limit.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/complex_math.h>
#include <stridemesh/kernels/element_op.h>

namespace stridemesh::detail {

template <class T>
using ComputeType = std::conditional_t<kIsSmallFloat<T>, float, T>;

template <ElementOp kOp>
inline constexpr int kInputsOf = info_of(kOp).inputs;

/// Whether the op has a kernel for elements of type T.
template <ElementOp kOp, class T>
inline constexpr bool kServes = (info_of(kOp).kinds & kind_of(kElementDType<T>)) != 0;

/// The type of the op's output, for inputs of type T.
template <ElementOp kOp, class T>
using ResultType =
    boost::mp11::mp_at_c<Elements, static_cast<std::size_t>(result_of(kOp, kElementDType<T>))>;

namespace element_math {

STRIDEMESH_HOST_DEVICE inline Bool truth(bool value) { return {static_cast<std::uint8_t>(value)}; }

template <class T>
STRIDEMESH_HOST_DEVICE T negate(T x) {
  if constexpr (kIsComplex<T>) {
    return {-x.re, -x.im};
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(0U - static_cast<std::make_unsigned_t<T>>(x));
  } else {
    return -x;
  }
}

template <class T>
STRIDEMESH_HOST_DEVICE bool is_negative(T x) {
  if constexpr (std::is_signed_v<T>) {
    return x < 0;
  } else {
    return false;
  }
}

/// Has the sign of the divisor.
template <class T>
STRIDEMESH_HOST_DEVICE T remainder(T a, T b) {
  T rest = 0;
  if constexpr (std::is_integral_v<T>) {
    // The lowest integer over -1 would trap.
    if (b != 0 && !(is_negative(b) && b == static_cast<T>(-1))) rest = static_cast<T>(a % b);
  } else {
    rest = std::fmod(a, b);
  }
  return rest != 0 && is_negative(rest) != is_negative(b) ? static_cast<T>(rest + b) : rest;
}

template <class T>
STRIDEMESH_HOST_DEVICE T floor_divide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) return 0;
    if (is_negative(b) && b == static_cast<T>(-1)) return negate(a);
    return static_cast<T>(a / b - (a % b != 0 && is_negative(a) != is_negative(b) ? 1 : 0));
  } else {
    if (b == 0) return a / b;
    // floor(a / b) is one too high where the quotient rounds up to a whole number.
    const T rest = std::fmod(a, b);
    const T whole = std::rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    return whole == 0 ? std::copysign(whole, a / b) : whole;
  }
}

template <class T>
STRIDEMESH_HOST_DEVICE T integer_power(T base, T exponent) {
  if (is_negative(exponent)) {
    if (base != 1 && base != static_cast<T>(-1)) return 0;
    return exponent % 2 != 0 ? base : 1;
  }
  T result = 1;
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2 != 0) result = combine<ReduceOp::prod>(result, base);
    base = combine<ReduceOp::prod>(base, base);
  }
  return result;
}

/// Never overflows, and so reaches the subnormals.
template <class T>
STRIDEMESH_HOST_DEVICE T sigmoid(T x) {
  const T small = std::exp(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <class T>
STRIDEMESH_HOST_DEVICE T normal_cdf(T x) {
  return std::erfc(x * static_cast<T>(-0.70710678118654752440)) / 2;
}

/// x * weight, for a weight that falls to 0 faster than x grows.
template <class T>
STRIDEMESH_HOST_DEVICE T damped(T x, T weight) {
  return weight == 0 ? std::copysign(weight, x) : x * weight;
}

template <ElementOp kOp>
STRIDEMESH_HOST_DEVICE Complex<double> complex_function(Complex<double> z) {
  if constexpr (kOp == ElementOp::exp) {
    return complex_math::exp(z);
  } else if constexpr (kOp == ElementOp::log) {
    return complex_math::log(z);
  } else if constexpr (kOp == ElementOp::sqrt) {
    return complex_math::sqrt(z);
  } else if constexpr (kOp == ElementOp::rsqrt) {
    return complex_math::divide({1, 0}, complex_math::sqrt(z));
  } else if constexpr (kOp == ElementOp::tanh) {
    return complex_math::tanh(z);
  } else {
    static_assert(kOp == ElementOp::sigmoid);
    return complex_math::sigmoid(z);
  }
}

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE T real_function(T x) {
  if constexpr (kOp == ElementOp::exp) {
    return std::exp(x);
  } else if constexpr (kOp == ElementOp::log) {
    return std::log(x);
  } else if constexpr (kOp == ElementOp::sqrt) {
    return std::sqrt(x);
  } else if constexpr (kOp == ElementOp::rsqrt) {
    return 1 / std::sqrt(x);
  } else if constexpr (kOp == ElementOp::tanh) {
    return std::tanh(x);
  } else if constexpr (kOp == ElementOp::sigmoid) {
    return sigmoid(x);
  } else if constexpr (kOp == ElementOp::gelu) {
    return damped(x, normal_cdf(x));
  } else {
    static_assert(kOp == ElementOp::silu);
    return damped(x, sigmoid(x));
  }
}

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE bool compare(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    return compare<kOp, int>(a.byte != 0, b.byte != 0);
  } else if constexpr (kOp == ElementOp::ne) {
    return !compare<ElementOp::eq>(a, b);
  } else if constexpr (kIsComplex<T>) {
    return a.re == b.re && a.im == b.im;
  } else if constexpr (kOp == ElementOp::eq) {
    return a == b;
  } else if constexpr (kOp == ElementOp::lt || kOp == ElementOp::gt) {
    return kOp == ElementOp::lt ? a < b : a > b;
  } else {
    return kOp == ElementOp::le ? a <= b : a >= b;
  }
}

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE T bitwise(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    return {bitwise<kOp, std::uint8_t>(a.byte != 0, b.byte != 0)};
  } else if constexpr (kOp == ElementOp::bitwise_xor) {
    return static_cast<T>(a ^ b);
  } else {
    return static_cast<T>(kOp == ElementOp::bitwise_and ? a & b : a | b);
  }
}

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE T gradient(T x, T dout) {
  if constexpr (kOp == ElementOp::relu_grad) {
    return x <= 0 ? 0 : dout;
  } else if constexpr (kOp == ElementOp::gelu_grad) {
    const T density = std::exp(x * x / -2) * static_cast<T>(0.39894228040143267794);
    return dout * (normal_cdf(x) + damped(x, density));
  } else {
    static_assert(kOp == ElementOp::silu_grad);
    const T small = std::exp(-std::fabs(x));
    const T large = 1 / (1 + small);
    return dout * ((x < 0 ? small * large : large) + damped(x, small * large * large));
  }
}

}  // namespace element_math

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE ResultType<kOp, T> evaluate(T x) {
  using namespace element_math;
  if constexpr (kOp == ElementOp::neg) {
    return negate(x);
  } else if constexpr (kOp == ElementOp::abs) {
    if constexpr (kIsComplex<T>) {
      return std::hypot(x.re, x.im);
    } else if constexpr (std::is_integral_v<T>) {
      return is_negative(x) ? negate(x) : x;
    } else {
      return std::fabs(x);
    }
  } else if constexpr (kOp == ElementOp::relu) {
    return is_negative(x) ? 0 : x;
  } else if constexpr (kOp == ElementOp::bitwise_not) {
    if constexpr (std::is_same_v<T, Bool>) {
      return truth(x.byte == 0);
    } else {
      return static_cast<T>(~x);
    }
  } else if constexpr (kIsComplex<T>) {
    return convert<T>(complex_function<kOp>(convert<Complex<double>>(x)));
  } else {
    return real_function<kOp>(x);
  }
}

template <ElementOp kOp, class T>
STRIDEMESH_HOST_DEVICE ResultType<kOp, T> evaluate(T a, T b) {
  using namespace element_math;
  if constexpr (kOp == ElementOp::add) {
    return combine<ReduceOp::sum>(a, b);
  } else if constexpr (kOp == ElementOp::sub) {
    return combine<ReduceOp::sum>(a, negate(b));
  } else if constexpr (kOp == ElementOp::mul && kIsComplex<T>) {
    return complex_product(a, b);
  } else if constexpr (kOp == ElementOp::mul) {
    return combine<ReduceOp::prod>(a, b);
  } else if constexpr (kOp == ElementOp::minimum) {
    return combine<ReduceOp::min>(a, b);
  } else if constexpr (kOp == ElementOp::maximum) {
    return combine<ReduceOp::max>(a, b);
  } else if constexpr (kOp >= ElementOp::eq && kOp <= ElementOp::ge) {
    return truth(compare<kOp>(a, b));
  } else if constexpr (kOp >= ElementOp::bitwise_and && kOp <= ElementOp::bitwise_xor) {
    return bitwise<kOp>(a, b);
  } else if constexpr (kIsComplex<T>) {
    const auto x = convert<Complex<double>>(a);
    const auto y = convert<Complex<double>>(b);
    return convert<T>(kOp == ElementOp::div ? complex_math::divide(x, y) : complex_math::pow(x, y));
  } else if constexpr (kOp == ElementOp::div) {
    return a / b;
  } else if constexpr (kOp == ElementOp::floor_divide) {
    return floor_divide(a, b);
  } else if constexpr (kOp == ElementOp::remainder) {
    return element_math::remainder(a, b);
  } else if constexpr (kOp == ElementOp::pow && std::is_integral_v<T>) {
    return integer_power(a, b);
  } else if constexpr (kOp == ElementOp::pow) {
    return std::pow(a, b);
  } else {
    return gradient<kOp>(a, b);
  }
}

/// clamp(x, low, high), or where(condition, a, b) with a Bool condition.
template <ElementOp kOp, class First, class T>
STRIDEMESH_HOST_DEVICE T evaluate(First first, T second, T third) {
  if constexpr (kOp == ElementOp::where) {
    return first.byte != 0 ? second : third;
  } else {
    static_assert(kOp == ElementOp::clamp);
    return combine<ReduceOp::min>(combine<ReduceOp::max>(first, second), third);
  }
}

/// Whether argmax (for ReduceOp::max) or argmin leaves `best` for a `value` that comes after it.
template <ReduceOp kOp, class T>
STRIDEMESH_HOST_DEVICE bool beats(T value, T best) {
  using element_math::compare;
  constexpr ElementOp kNoBetter = kOp == ReduceOp::max ? ElementOp::le : ElementOp::ge;
  return !compare<kNoBetter>(value, best) && compare<ElementOp::eq>(best, best);
}

}  // namespace stridemesh::detail
