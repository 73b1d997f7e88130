// Part of vector_loops.cpp: rand, randn and arange.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// random_block() of `count` blocks, and maybe of a few more, as pairs of words.
HWY_NOINLINE void random_words(std::uint64_t* out, RandomLaw distribution, std::uint64_t seed,
                               std::uint64_t first, std::int64_t count) {
#if STRIDEMESH_HAS_VECTORS
  // A word is the low half of a lane, which is all that the multiplication reads.
  const hn::ScalableTag<std::uint64_t> d;
  const hn::Repartition<std::uint32_t, decltype(d)> halves;
  constexpr std::int64_t kLanes = hn::MaxLanes(d);
  static_assert(kRandomBlocks % kLanes == 0);
  const auto low = hn::Set(d, UINT32_MAX);
  for (std::int64_t i = 0; i < count; i += kLanes) {
    auto w0 = hn::Add(hn::Iota(d, 0), hn::Set(d, first + i));
    auto w1 = hn::ShiftRight<32>(w0);
    auto w2 = hn::Set(d, static_cast<std::uint64_t>(distribution));
    auto w3 = hn::Zero(d);
#pragma GCC unroll 10
    for (std::uint32_t round = 0; round < kPhiloxRounds; ++round) {
      const auto key0 = static_cast<std::uint32_t>(seed) + round * kPhiloxKeyStep0;
      const auto key1 = static_cast<std::uint32_t>(seed >> 32) + round * kPhiloxKeyStep1;
      const auto a = hn::MulEven(hn::BitCast(halves, w0), hn::Set(halves, kPhiloxFactor0));
      const auto b = hn::MulEven(hn::BitCast(halves, w2), hn::Set(halves, kPhiloxFactor1));
      w0 = hn::Xor(hn::ShiftRight<32>(b), hn::Xor(w1, hn::Set(d, key0)));
      w2 = hn::Xor(hn::ShiftRight<32>(a), hn::Xor(w3, hn::Set(d, key1)));
      w1 = b;
      w3 = a;
    }
    hn::StoreInterleaved2(hn::Or(hn::And(w0, low), hn::ShiftLeft<32>(w1)),
                          hn::Or(hn::And(w2, low), hn::ShiftLeft<32>(w3)), d, out + 2 * i);
  }
#else
  for (std::int64_t i = 0; i < count; ++i) {
    const PhiloxWords x = random_block(distribution, seed, first + i);
    out[2 * i] = std::uint64_t{x.w1} << 32 | x.w0;
    out[2 * i + 1] = std::uint64_t{x.w3} << 32 | x.w2;
  }
#endif
}

template <RandomLaw kLaw, class T>
HWY_FLATTEN void random_blocks(std::byte* out, std::uint64_t seed, std::uint64_t first,
                               std::int64_t count) {
  using Bits = random_stream::Bits<T>;
  constexpr std::int64_t kPairs = sizeof(PhiloxWords) / sizeof(T) / 2;
  alignas(kCacheLine) std::array<std::uint64_t, 2 * kRandomBlocks> words;
  random_words(words.data(), kLaw, seed, first, count);
  const auto* const bits = reinterpret_cast<const std::byte*>(words.data());
  STRIDEMESH_INDEPENDENT_STEPS
  for (std::int64_t i = 0; i < count * kPairs; ++i) {
    const RandomPair<T> pair =
        random_pair<kLaw, T>(element<Bits>(bits, 2 * i), element<Bits>(bits, 2 * i + 1));
    set_element(out, 2 * i, pair.even);
    set_element(out, 2 * i + 1, pair.odd);
  }
}

template <RandomLaw kLaw, class T>
HWY_FLATTEN void random_elements(std::byte* out, std::uint64_t seed, std::uint64_t first,
                                 std::uint64_t step, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    set_element(out, i, random_value<kLaw, T>(seed, first + i * step));
  }
}

template <RandomLaw kLaw, class T>
constexpr RandomLoops kRandomLoops{random_blocks<kLaw, T>, random_elements<kLaw, T>};

RandomLoops find_random(RandomLaw distribution, DType dtype) {
  using enum RandomLaw;
  if (dtype == DType::float32) {
    return distribution == uniform ? kRandomLoops<uniform, float> : kRandomLoops<normal, float>;
  }
  return distribution == uniform ? kRandomLoops<uniform, double> : kRandomLoops<normal, double>;
}

template <class T>
HWY_FLATTEN void range(T* out, T start, T step, std::int64_t first, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) out[i] = arange_value(start, step, first + i);
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
