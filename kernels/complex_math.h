#pragma once

// Complex arithmetic in float64 for host and device code, where std::complex is not to be had.

#include <cmath>

#include <stridemesh/dense/element.h>

namespace stridemesh::detail::complex_math {

using Number = Complex<double>;

STRIDEMESH_HOST_DEVICE inline Number multiply(Number a, Number b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/// Scales by the divisor's larger part, so that no square overflows.
STRIDEMESH_HOST_DEVICE inline Number divide(Number a, Number b) {
  if (b.im == 0) return {a.re / b.re, a.im / b.re};
  if (std::fabs(b.re) < std::fabs(b.im)) {
    a = {a.im, -a.re};
    b = {b.im, -b.re};
  }
  const double ratio = b.im / b.re;
  const double scale = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
}

STRIDEMESH_HOST_DEVICE inline Number exp(Number z) {
  const double size = std::exp(z.re);
  if (z.im == 0) return {size, z.im};
  if (size == 0 && !std::isfinite(z.im)) return {0, 0};
  return {size * std::cos(z.im), size * std::sin(z.im)};
}

STRIDEMESH_HOST_DEVICE inline Number log(Number z) {
  return {std::log(std::hypot(z.re, z.im)), std::atan2(z.im, z.re)};
}

STRIDEMESH_HOST_DEVICE inline Number sqrt(Number z) {
  if (std::isinf(z.im)) return {std::fabs(z.im), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  // The scale keeps the sum from overflowing, and a subnormal from losing bits.
  const double scale = std::fabs(z.re) + std::fabs(z.im) > 1 ? 0.25 : 0x1p108;
  const double sum = std::fabs(z.re * scale) + std::hypot(z.re * scale, z.im * scale);
  const double large = std::sqrt(sum / 2) / std::sqrt(scale);
  const double small = std::fabs(z.im) / (2 * large);
  if (z.re >= 0) return {large, std::copysign(small, z.im)};
  return {small, std::copysign(large, z.im)};
}

STRIDEMESH_HOST_DEVICE inline Number tanh(Number z) {
  if (z.im == 0) return {std::tanh(z.re), z.im};
  const double cos = std::cos(z.im);
  const double turn = std::sin(z.im) * cos;
  if (std::fabs(z.re) > 20) {  // sinh would overflow, and the real part has rounded to 1.
    return {std::copysign(1.0, z.re), 4 * turn * std::exp(-2 * std::fabs(z.re))};
  }
  const double sinh = std::sinh(z.re);
  const double divisor = sinh * sinh + cos * cos;
  return {sinh * std::cosh(z.re) / divisor, turn / divisor};
}

STRIDEMESH_HOST_DEVICE inline Number sigmoid(Number z) {
  const bool negative = z.re < 0;
  const Number small = exp(negative ? z : Number{-z.re, -z.im});
  return divide(negative ? small : Number{1, 0}, {1 + small.re, small.im});
}

/// Small whole exponents multiply, so that the square of i is exactly -1.
STRIDEMESH_HOST_DEVICE inline Number pow(Number base, Number exponent) {
  const double times = std::fabs(exponent.re);
  if (exponent.im == 0 && times <= 64 && times == std::floor(times)) {
    Number result{1, 0};
    for (int left = static_cast<int>(times); left > 0; left /= 2) {
      if (left % 2 != 0) result = multiply(result, base);
      base = multiply(base, base);
    }
    return exponent.re < 0 ? divide({1, 0}, result) : result;
  }
  if (base.re == 0 && base.im == 0 && exponent.re > 0) return {0, 0};
  return exp(multiply(exponent, log(base)));
}

}  // namespace stridemesh::detail::complex_math
