#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define STRIDEMESH_HOST_DEVICE __host__ __device__
#else
#define STRIDEMESH_HOST_DEVICE
#endif

namespace stridemesh {
namespace detail {

/// std::bit_cast that device code can call.
template <class To, class From>
STRIDEMESH_HOST_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

/// A binary float narrower than `float`, for storage. It rounds once, to nearest even. A format
/// with no infinity saturates at its largest value, as PyTorch does since 2.12.
template <class Bits, int kExponentBits, bool kHasInfinity>
struct SmallFloat {
  Bits bits;

  SmallFloat() = default;
  STRIDEMESH_HOST_DEVICE explicit SmallFloat(double value) : bits(round_to_bits(value)) {}

  STRIDEMESH_HOST_DEVICE explicit operator float() const {
    const std::uint32_t magnitude = bits & (kSign - 1);
    const std::uint32_t sign = (bits & kSign) != 0 ? 0x80000000U : 0U;
    const std::uint32_t aligned = magnitude << (23 - kFractionBits);
    if (magnitude >= kOverflow) return same_bits<float>(sign | 0x7F800000U | aligned);
    // Multiplying by a power of two moves the bias, and normalises subnormals on the way.
    constexpr std::uint32_t kRebias = (254U - kBias) << 23;
    return same_bits<float>(sign | aligned) * same_bits<float>(std::uint32_t{kRebias});
  }

 private:
  static constexpr int kFractionBits = 8 * static_cast<int>(sizeof(Bits)) - 1 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr std::uint32_t kSign = 1U << (kExponentBits + kFractionBits);
  static constexpr std::uint32_t kOverflow =
      kHasInfinity ? ((1U << kExponentBits) - 1) << kFractionBits : kSign - 1;
  static constexpr std::uint32_t kLimit = kHasInfinity ? kOverflow : kOverflow - 1;
  static constexpr std::uint32_t kNan = kOverflow | (1U << (kFractionBits - 1));

  STRIDEMESH_HOST_DEVICE static Bits round_to_bits(double value) {
    const auto wide = same_bits<std::uint64_t>(value);
    const std::uint32_t sign = (wide >> 63) != 0 ? kSign : 0U;
    const std::uint64_t magnitude = wide & ~(1ULL << 63);
    if (magnitude > 0x7FF0000000000000ULL) return static_cast<Bits>(sign | kNan);

    const int exponent = static_cast<int>(magnitude >> 52) - 1023 + kBias;
    const int shift = 52 - kFractionBits + (exponent < 1 ? 1 - exponent : 0);
    if (shift > 53) return static_cast<Bits>(sign);
    const std::uint64_t significand = (magnitude & ((1ULL << 52) - 1)) | (1ULL << 52);
    const std::uint64_t to_even = (1ULL << (shift - 1)) - 1 + ((significand >> shift) & 1);
    // The leading 1 of a normal number, and any carry, add themselves to the exponent.
    std::uint64_t result = (significand + to_even) >> shift;
    if (exponent > 1) result += static_cast<std::uint64_t>(exponent - 1) << kFractionBits;
    return static_cast<Bits>(sign | (result < kLimit ? result : kLimit));
  }
};

}  // namespace detail

/// Float16, BFloat16, Float8E4M3FN and Float8E5M2 are the C++ types of the narrow floats. Each
/// converts explicitly from `double`, rounding to nearest even, and to `float`. They have no
/// arithmetic.
using Float16 = detail::SmallFloat<std::uint16_t, 5, true>;
using BFloat16 = detail::SmallFloat<std::uint16_t, 8, true>;
using Float8E4M3FN = detail::SmallFloat<std::uint8_t, 4, false>;
using Float8E5M2 = detail::SmallFloat<std::uint8_t, 5, true>;

}  // namespace stridemesh
