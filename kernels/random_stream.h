#pragma once

// The values of rand and randn, for host and device code. Seeds are saved with models, so this
// stream is frozen: no release may change a bit of it.
//
// A block is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) of the counter (the block's number
// in two words, low first; the RandomLaw; 0) under the key (the seed, low word first). Element n
// takes word n % 4 of block n / 4, or in float64 the pair of words n % 2 of block n / 2, low first.
//
// rand is the top 24 or 53 bits as a fraction. float16 and bfloat16 round the float32 toward 0.
// randn is Box and Muller's: an even element and the next are r cos(t) and r sin(t), with r from
// the bits of the first and t from those of the second. float16 and bfloat16 round the float32 to
// nearest. Every step is an IEEE operation, with each fused multiply-add spelled out, so that all
// devices get the same bits.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include <stridemesh/dense/element.h>

namespace stridemesh::detail {

enum class RandomLaw : std::uint8_t { uniform, normal };

struct PhiloxWords {
  std::uint32_t w0, w1, w2, w3;
};

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::uint32_t kPhiloxFactor0 = 0xD2511F53;
inline constexpr std::uint32_t kPhiloxFactor1 = 0xCD9E8D57;
inline constexpr std::uint32_t kPhiloxKeyStep0 = 0x9E3779B9;
inline constexpr std::uint32_t kPhiloxKeyStep1 = 0xBB67AE85;

template <int kRounds = kPhiloxRounds>
STRIDEMESH_HOST_DEVICE inline PhiloxWords philox(PhiloxWords x, std::uint32_t key0,
                                                 std::uint32_t key1) {
  if constexpr (kRounds == 0) {
    return x;
  } else {
    const std::uint64_t a = std::uint64_t{kPhiloxFactor0} * x.w0;
    const std::uint64_t b = std::uint64_t{kPhiloxFactor1} * x.w2;
    return philox<kRounds - 1>(
        {static_cast<std::uint32_t>(b >> 32) ^ x.w1 ^ key0, static_cast<std::uint32_t>(b),
         static_cast<std::uint32_t>(a >> 32) ^ x.w3 ^ key1, static_cast<std::uint32_t>(a)},
        key0 + kPhiloxKeyStep0, key1 + kPhiloxKeyStep1);
  }
}

STRIDEMESH_HOST_DEVICE inline PhiloxWords random_block(RandomLaw distribution, std::uint64_t seed,
                                                       std::uint64_t block) {
  return philox({static_cast<std::uint32_t>(block), static_cast<std::uint32_t>(block >> 32),
                 static_cast<std::uint32_t>(distribution), 0},
                static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32));
}

/// The values of an even element and of the next.
template <class T>
struct RandomPair {
  T even;
  T odd;
};

namespace random_stream {

/// The random bits of one element of type T, which is float or double.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
template <class T>
inline constexpr int kWidth = 8 * sizeof(T);
template <class T>
inline constexpr int kPrecision = sizeof(T) == 4 ? 24 : 53;

/// By way of a signed integer, which every vector unit converts.
template <class T>
STRIDEMESH_HOST_DEVICE inline T to_real(Bits<T> bits) {
  return static_cast<T>(static_cast<std::make_signed_t<Bits<T>>>(bits));
}

template <class T>
STRIDEMESH_HOST_DEVICE inline T fraction(Bits<T> bits) {
  constexpr T kUnit = 1 / static_cast<T>(Bits<T>{1} << kPrecision<T>);
  return to_real<T>(bits >> (kWidth<T> - kPrecision<T>)) * kUnit;
}

/// 1/n + x/(n + 2) + x^2/(n + 4) + ..., up to the divisor kLast.
template <int kN, int kLast, class T>
STRIDEMESH_HOST_DEVICE inline T atanh_series(T x) {
  constexpr T kTerm = T{1} / kN;
  if constexpr (kN >= kLast) {
    return kTerm;
  } else {
    return std::fma(atanh_series<kN + 2, kLast>(x), x, kTerm);
  }
}

template <int kN>
inline constexpr double kFactorial = kN* kFactorial<kN - 1>;
template <>
inline constexpr double kFactorial<0> = 1;

/// 1/n! + x/(n + 2)! + x^2/(n + 4)! + ..., up to the divisor kLast!.
template <int kN, int kLast, class T>
STRIDEMESH_HOST_DEVICE inline T factorial_series(T x) {
  constexpr auto kTerm = static_cast<T>(1 / kFactorial<kN>);
  if constexpr (kN >= kLast) {
    return kTerm;
  } else {
    return std::fma(factorial_series<kN + 2, kLast>(x), x, kTerm);
  }
}

/// sqrt(-2 log(u)), where u in (0, 1] is the odd fraction that all bits but the last give.
template <class T>
STRIDEMESH_HOST_DEVICE inline T radius(Bits<T> bits) {
  constexpr int kFraction = kPrecision<T> - 1;
  const auto root_of_half = same_bits<Bits<T>>(static_cast<T>(0.70710678118654752440));
  // u = m / 2^halvings, with m between the root of 1/2 and the root of 2.
  const auto scaled = same_bits<Bits<T>>(to_real<T>((bits >> 1) | 1));
  const Bits<T> exponent = (scaled - root_of_half) >> kFraction;
  const T m = same_bits<T>(scaled - (exponent << kFraction));
  const T halvings = to_real<T>(kWidth<T> - 1 - exponent);
  const T s = (1 - m) / (1 + m);
  const T series = atanh_series < 1, sizeof(T) == 4 ? 9 : 21 > (s * s);
  return std::sqrt(std::fma(4 * s, series, halvings * static_cast<T>(1.38629436111989061883)));
}

/// The top two bits pick a quarter turn, and the rest, as a signed number, the angle from there.
template <class T>
STRIDEMESH_HOST_DEVICE inline RandomPair<T> normal_pair(Bits<T> first, Bits<T> second) {
  constexpr T kRadians =
      static_cast<T>(0.78539816339744830962) / static_cast<T>(Bits<T>{1} << (kWidth<T> - 1));
  constexpr int kLast = sizeof(T) == 4 ? 9 : 17;
  const T angle = to_real<T>(second << 2) * kRadians;
  const T sin = angle * factorial_series<1, kLast>(-angle * angle);
  const T cos = factorial_series<0, kLast + 1>(-angle * angle);
  const bool turned = ((second >> (kWidth<T> - 2)) & 1) != 0;
  const T r = radius<T>(first);
  const T reach = (second >> (kWidth<T> - 1)) != 0 ? -r : r;
  return {reach * (turned ? -sin : cos), reach * (turned ? cos : sin)};
}

}  // namespace random_stream

/// Two elements of float or double from their bits.
template <RandomLaw kLaw, class T>
STRIDEMESH_HOST_DEVICE inline RandomPair<T> random_pair(random_stream::Bits<T> even,
                                                        random_stream::Bits<T> odd) {
  if constexpr (kLaw == RandomLaw::uniform) {
    return {random_stream::fraction<T>(even), random_stream::fraction<T>(odd)};
  } else {
    return random_stream::normal_pair<T>(even, odd);
  }
}

/// The bits of a uniform float32 that a narrower float T keeps.
template <class T>
inline constexpr std::uint32_t kUniformMask = ~0U << (std::is_same_v<T, Float16> ? 13 : 16);

/// The element with this number. T is Float16, BFloat16, float or double.
template <RandomLaw kLaw, class T>
STRIDEMESH_HOST_DEVICE T random_value(std::uint64_t seed, std::uint64_t number) {
  if constexpr (kIsSmallFloat<T>) {
    auto bits = same_bits<std::uint32_t>(random_value<kLaw, float>(seed, number));
    if constexpr (kLaw == RandomLaw::uniform) bits &= kUniformMask<T>;
    return convert<T>(same_bits<float>(bits));
  } else {
    const PhiloxWords x = random_block(kLaw, seed, number / (16 / sizeof(T)));
    RandomPair<T> pair{};
    if constexpr (std::is_same_v<T, double>) {
      pair =
          random_pair<kLaw, T>(std::uint64_t{x.w1} << 32 | x.w0, std::uint64_t{x.w3} << 32 | x.w2);
    } else {
      const bool first = number % 4 < 2;
      pair = random_pair<kLaw, T>(first ? x.w0 : x.w2, first ? x.w1 : x.w3);
    }
    return number % 2 == 0 ? pair.even : pair.odd;
  }
}

/// Element `number` of arange, for std::int64_t or double. A product and a sum, each rounded.
template <class T>
STRIDEMESH_HOST_DEVICE inline T arange_value(T start, T step, std::int64_t number) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<std::uint64_t>(number) * step + start);
  } else {
    // No compiler may fuse this product with the sum, as it could a plain one.
    return std::fma(static_cast<T>(number), step, T{0}) + start;
  }
}

}  // namespace stridemesh::detail
