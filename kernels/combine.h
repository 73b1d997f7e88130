#pragma once

// The one definition of each ReduceOp on two elements, for host and device code.

#include <cmath>
#include <type_traits>

#include <stridemesh/dense/element.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail {

template <class T>
STRIDEMESH_HOST_DEVICE T complex_product(T a, T b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

/// Complex elements take only sum and prod.
template <ReduceOp kOp, class T>
STRIDEMESH_HOST_DEVICE T combine(T a, T b) {
  if constexpr (std::is_same_v<T, Bool>) {
    constexpr bool kEither = kOp == ReduceOp::sum || kOp == ReduceOp::max;
    const bool left = a.byte != 0;
    const bool right = b.byte != 0;
    return {static_cast<std::uint8_t>(kEither ? left || right : left && right)};
  } else if constexpr (kIsSmallFloat<T>) {
    return convert<T>(combine<kOp>(static_cast<float>(a), static_cast<float>(b)));
  } else if constexpr (kIsComplex<T>) {
    if constexpr (kOp == ReduceOp::sum) {
      return {a.re + b.re, a.im + b.im};
    } else {
      // 1 must be an exact identity, but its imaginary 0 times an infinity would be NaN.
      const auto is_one = [](T z) { return z.re == 1 && z.im == 0 && !std::signbit(z.im); };
      return is_one(a) ? b : (is_one(b) ? a : complex_product(a, b));
    }
  } else if constexpr (kOp == ReduceOp::max || kOp == ReduceOp::min) {
    const bool b_wins = kOp == ReduceOp::max ? b > a : b < a;
    return b_wins || b != b ? b : a;  // NOLINT(misc-redundant-expression): true for NaN
  } else if constexpr (std::is_integral_v<T>) {
    // Unsigned, and at least as wide as int, so that overflow wraps.
    using Wide = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
    const auto left = static_cast<Wide>(static_cast<std::make_unsigned_t<T>>(a));
    const auto right = static_cast<Wide>(static_cast<std::make_unsigned_t<T>>(b));
    return static_cast<T>(kOp == ReduceOp::sum ? left + right : left * right);
  } else {
    return kOp == ReduceOp::sum ? a + b : a * b;
  }
}

}  // namespace stridemesh::detail
