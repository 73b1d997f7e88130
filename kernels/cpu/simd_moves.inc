// Part of simd.cpp: moves along one row. Each vector loop leaves its remainder to a scalar loop,
// which does everything on Highway's one-lane target.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Bytes = hn::ScalableTag<std::uint8_t>;
constexpr std::int64_t kVectorBytes = hn::MaxLanes(Bytes());

/// Shuffles are cheap only within blocks of this many bytes.
constexpr int kBlockBytes = 16;

/// Elements of 16 bytes take two lanes.
template <int kSize>
using LaneOf = hwy::UnsignedFromSize<std::min(kSize, 8)>;

#if HWY_TARGET != HWY_SCALAR
template <class D>
HWY_INLINE hn::Vec<D> load_vector(D d, const std::byte* from) {
  const hn::Repartition<std::uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
}

template <class D>
HWY_INLINE void store_vector(hn::Vec<D> v, D /*d*/, std::byte* to) {
  const hn::Repartition<std::uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<std::uint8_t*>(to));
}

/// With kStreams, `to` is aligned and the vector bypasses the cache.
template <bool kStreams, class D>
HWY_INLINE void write_vector(hn::Vec<D> v, D d, std::byte* to) {
  if constexpr (kStreams) {
    hn::Stream(v, d, reinterpret_cast<hn::TFromD<D>*>(to));
  } else {
    store_vector(v, d, to);
  }
}
#endif

void stream(std::byte* out, const std::byte* in, std::int64_t bytes, Lookahead& ahead) {
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr std::int64_t kBurst = 8 * kCacheLine;
  at = std::min<std::int64_t>(bytes, -reinterpret_cast<std::intptr_t>(out) & (kCacheLine - 1));
  if (at > 0) std::memcpy(out, in, at);
  const std::int64_t lines_end = at + (bytes - at) / kCacheLine * kCacheLine;
  while (at < lines_end) {
    const std::int64_t end = std::min(at + kBurst, lines_end);
    ahead.advance(end - at);
    for (; at < end; at += kCacheLine) {
      for (std::int64_t i = 0; i < kCacheLine; i += kVectorBytes) {
        hn::Stream(load_vector(Bytes(), in + at + i), Bytes(),
                   reinterpret_cast<std::uint8_t*>(out + at + i));
      }
    }
  }
#endif
  if (at == bytes) return;
  ahead.advance(bytes - at);
  std::memcpy(out + at, in + at, bytes - at);
}

void end_streaming() { hwy::FlushStream(); }

std::uint64_t weighted_sum(const std::byte* words, const std::uint32_t* weights,
                           std::int64_t count) {
  std::uint64_t sum = 0;
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<std::uint32_t> d;
  const hn::Repartition<std::uint64_t, decltype(d)> wide;
  const auto odd_lanes = [&](auto v) {
    return hn::BitCast(d, hn::ShiftRight<32>(hn::BitCast(wide, v)));
  };
  auto even = hn::Zero(wide);
  auto odd = hn::Zero(wide);
  for (; at + kVectorBytes / 4 <= count; at += kVectorBytes / 4) {
    const auto word = load_vector(d, words + 4 * at);
    const auto weight = hn::LoadU(d, weights + at);
    even = hn::Add(even, hn::MulEven(word, weight));
    odd = hn::Add(odd, hn::MulEven(odd_lanes(word), odd_lanes(weight)));
  }
  // With AVX-512, g++ has SumOfLanes add them as signed numbers, which must not wrap.
  std::array<std::uint64_t, kVectorBytes / 8> lanes{};
  hn::StoreU(hn::Add(even, odd), wide, lanes.data());
  for (const std::uint64_t lane : lanes) sum += lane;
#endif
  for (; at < count; ++at) {
    std::uint32_t word = 0;
    std::memcpy(&word, words + 4 * at, sizeof word);
    sum += std::uint64_t{word} * weights[at];
  }
  return sum;
}

template <int kSize>
void reverse(std::byte* out, const std::byte* in, std::int64_t count) {
  const std::int64_t bytes = count * kSize;
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<LaneOf<std::max(kSize, 2)>> d;  // Highway 1.0.3 cannot reverse bytes.
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    auto v = hn::Reverse(d, load_vector(d, in - (at + kVectorBytes - kSize)));
    if constexpr (kSize == 1) v = hn::Or(hn::ShiftLeft<8>(v), hn::ShiftRight<8>(v));
    if constexpr (kSize == 16) v = hn::Reverse2(d, v);
    store_vector(v, d, out + at);
  }
#endif
  for (; at < bytes; at += kSize) std::memcpy(out + at, in - at, kSize);
}

template <int kSize>
void repeat(std::byte* out, const std::byte* in, std::int64_t count) {
  const std::int64_t bytes = count * kSize;
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  HWY_ALIGN std::array<std::uint8_t, 16> block{};
  for (int i = 0; i < 16; i += kSize) std::memcpy(&block[i], in, kSize);
  const auto v = hn::LoadDup128(Bytes(), block.data());
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) store_vector(v, Bytes(), out + at);
#endif
  for (; at < bytes; at += kSize) std::memcpy(out + at, in, kSize);
}

template <int kSize, int kWays>
void split_ways(const Planes planes, const std::byte* packed, std::int64_t count) {
  const std::int64_t bytes = count * kSize;
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kSize < 16) {
    const hn::ScalableTag<LaneOf<kSize>> d;
    // If the last plane is skipped, the gap after the last element may not be there to read.
    const std::int64_t end = planes[kWays - 1] == nullptr ? bytes - kSize : bytes;
    for (; at + kVectorBytes <= end; at += kVectorBytes) {
      const auto* from = reinterpret_cast<const LaneOf<kSize>*>(packed + at * kWays);
      std::array<hn::Vec<decltype(d)>, kWays> v;
      if constexpr (kWays == 2) hn::LoadInterleaved2(d, from, v[0], v[1]);
      if constexpr (kWays == 3) hn::LoadInterleaved3(d, from, v[0], v[1], v[2]);
      if constexpr (kWays == 4) hn::LoadInterleaved4(d, from, v[0], v[1], v[2], v[3]);
      for (int p = 0; p < kWays; ++p) {
        if (planes[p] != nullptr) store_vector(v[p], d, planes[p] + at);
      }
    }
  }
#endif
  for (; at < bytes; at += kSize) {
    for (std::int64_t p = 0; p < kWays; ++p) {
      if (planes[p] != nullptr) std::memcpy(planes[p] + at, packed + at * kWays + p * kSize, kSize);
    }
  }
}

template <int kSize, int kWays>
void merge_ways(std::byte* packed, const Planes planes, std::int64_t count) {
  const std::int64_t bytes = count * kSize;
  std::int64_t at = 0;
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kSize < 16) {
    const hn::ScalableTag<LaneOf<kSize>> d;
    for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
      auto* to = reinterpret_cast<LaneOf<kSize>*>(packed + at * kWays);
      std::array<hn::Vec<decltype(d)>, kWays> v;
      for (int p = 0; p < kWays; ++p) v[p] = load_vector(d, planes[p] + at);
      if constexpr (kWays == 2) hn::StoreInterleaved2(v[0], v[1], d, to);
      if constexpr (kWays == 3) hn::StoreInterleaved3(v[0], v[1], v[2], d, to);
      if constexpr (kWays == 4) hn::StoreInterleaved4(v[0], v[1], v[2], v[3], d, to);
    }
  }
#endif
  for (; at < bytes; at += kSize) {
    for (std::int64_t p = 0; p < kWays; ++p) {
      std::memcpy(packed + at * kWays + p * kSize, planes[p] + at, kSize);
    }
  }
}

template <int kSize>
void split(const Planes& planes, const std::byte* packed, int ways, std::int64_t count) {
  if (ways == 2) split_ways<kSize, 2>(planes, packed, count);
  if (ways == 3) split_ways<kSize, 3>(planes, packed, count);
  if (ways == 4) split_ways<kSize, 4>(planes, packed, count);
}

template <int kSize>
void merge(std::byte* packed, const Planes& planes, int ways, std::int64_t count) {
  if (ways == 2) merge_ways<kSize, 2>(packed, planes, count);
  if (ways == 3) merge_ways<kSize, 3>(packed, planes, count);
  if (ways == 4) merge_ways<kSize, 4>(packed, planes, count);
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
