#pragma once

// Casts from float32, float16 and bfloat16 to float8, two elements at a time, with convert()'s
// bits.

#include <stridemesh/dense/element.h>
#include <stridemesh/kernels/cuda/thread.h>

namespace stridemesh::detail::cuda {

template <class To, class From>
inline constexpr bool kIsCastToFloat8 = kIsSmallFloat<To> && sizeof(To) == 1 &&
                                        (std::is_same_v<From, float> ||
                                         (kIsSmallFloat<From> && sizeof(From) == 2));

/// The absolute value, as the bits of a float32.
template <class From>
STRIDEMESH_THREAD_CODE std::uint32_t magnitude_of(From value) {
  if constexpr (std::is_same_v<From, BFloat16>) {
    return (value.bits & 0x7FFFU) << 16;
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<From, Float16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return magnitude_of(wide);
#endif
  } else {
    return same_bits<std::uint32_t>(static_cast<float>(value)) & 0x7FFFFFFFU;
  }
}

/// The sign bit, in its place in a float8.
template <class From>
STRIDEMESH_THREAD_CODE std::uint32_t float8_sign_of(From value) {
  return same_bits<Unit<sizeof(From)>>(value) >> (8 * sizeof(From) - 8) & 0x80U;
}

inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

/// What `cvt.rn.satfinite` makes of a magnitude: infinity becomes the largest number, and NaN 0x7F.
template <class To>
STRIDEMESH_THREAD_CODE std::uint32_t saturated(std::uint32_t magnitude) {
  constexpr bool kIsE4M3 = std::is_same_v<To, Float8E4M3FN>;
  constexpr std::uint32_t kDropped = kIsE4M3 ? 20 : 21;
  constexpr std::uint32_t kRebias = 127 - (kIsE4M3 ? 7 : 15);
  constexpr std::uint32_t kLargest = kIsE4M3 ? 0x7E : 0x7B;
  // Adding a float whose last place is the smallest subnormal leaves the rounding to the FPU.
  constexpr std::uint32_t kAnchor = (kRebias + 1 + kDropped) << 23;
  const float anchored = same_bits<float>(magnitude) + same_bits<float>(std::uint32_t{kAnchor});
  const std::uint32_t subnormal = same_bits<std::uint32_t>(anchored) - kAnchor;
  const std::uint32_t to_even = (1U << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1U);
  const std::uint32_t normal =
      lesser((magnitude + to_even - (kRebias << 23)) >> kDropped, kLargest);
  if (magnitude > kInfinityBits) return 0x7F;
  return magnitude < (kRebias + 1) << 23 ? subnormal : normal;
}

/// Both in one instruction, from sm_89 on. `low` goes to the low byte.
template <class To>
STRIDEMESH_THREAD_CODE std::uint32_t saturated(std::uint32_t low, std::uint32_t high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  const auto a = same_bits<float>(high);
  const auto b = same_bits<float>(low);
  std::uint16_t pair;
  if constexpr (std::is_same_v<To, Float8E4M3FN>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(a), "f"(b));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(a), "f"(b));
  }
  return pair;
#else
  return saturated<To>(low) | saturated<To>(high) << 8;
#endif
}

/// The signs are carried over by hand, since the instruction drops that of a NaN.
template <class To, class From>
STRIDEMESH_THREAD_CODE std::uint16_t float8_pair(From low, From high) {
  const std::uint32_t first = magnitude_of(low);
  const std::uint32_t second = magnitude_of(high);
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<To, Float8E4M3FN>) {
    pair = saturated<To>(first, second);
  } else {
    // This format does not saturate. Infinity is 1 above its largest number, and our NaN 3 above.
    constexpr std::uint32_t kFirstOverflow = 0x47700000;  // 61440
    const auto excess = [](std::uint32_t magnitude) {
      return magnitude > kInfinityBits ? 3U : std::uint32_t{magnitude >= kFirstOverflow};
    };
    pair = saturated<To>(lesser(first, kFirstOverflow), lesser(second, kFirstOverflow)) +
           excess(first) + (excess(second) << 8);
  }
  return static_cast<std::uint16_t>(pair | float8_sign_of(low) | float8_sign_of(high) << 8);
}

}  // namespace stridemesh::detail::cuda
