// Part of simd.cpp: copies of short pieces, one at a time or several in a shuffle.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

template <int kBytes>
HWY_INLINE void move_bytes(std::byte* to, const std::byte* from) {
#if HWY_TARGET != HWY_SCALAR
  // The compiler would split a memcpy into blocks.
  if constexpr (kBytes > kBlockBytes) {
    const hn::CappedTag<std::uint8_t, kBytes> d;
    constexpr int kStep = hn::MaxLanes(d);
    for (int at = 0; at < kBytes; at += kStep) store_vector(load_vector(d, from + at), d, to + at);
    return;
  }
#endif
  std::memcpy(to, from, kBytes);
}

/// Copies pieces of kWidth bytes or, with kMore, of more than that: then the last move overlaps.
/// Only pieces of a line or more may take more than two moves.
template <int kWidth, bool kMore>
void copy_pieces_of(std::byte* out, const std::byte* in, const PieceLoops job, Lookahead& ahead) {
  const std::int64_t last = job.bytes - kWidth;
  for (std::int64_t row = 0; row < job.outer.size; ++row) {
    ahead.advance(job.inner.size * job.bytes);
    std::byte* to = out + row * job.outer.strides[0];
    const std::byte* from = in + row * job.outer.strides[1];
    HWY_UNROLL(2)
    for (std::int64_t i = 0; i < job.inner.size; ++i) {
      std::byte* const piece_out = to + i * job.inner.strides[0];
      const std::byte* const piece_in = from + i * job.inner.strides[1];
      move_bytes<kWidth>(piece_out, piece_in);
      if constexpr (kMore && kWidth == kCacheLine) {
        const auto address = reinterpret_cast<std::intptr_t>(piece_out);
        for (std::int64_t at = kWidth - address % kWidth; at < last; at += kWidth) {
          move_bytes<kWidth>(piece_out + at, piece_in + at);
        }
      }
      if constexpr (kMore) move_bytes<kWidth>(piece_out + last, piece_in + last);
    }
  }
}

template <int kWidth = kCacheLine>
void copy_pieces(std::byte* out, const std::byte* in, const PieceLoops& job, Lookahead& ahead) {
  if (job.bytes == kWidth) return copy_pieces_of<kWidth, false>(out, in, job, ahead);
  if constexpr (kWidth > 1) {
    if (job.bytes > kWidth) return copy_pieces_of<kWidth, true>(out, in, job, ahead);
    copy_pieces<kWidth / 2>(out, in, job, ahead);
  }
}

#if HWY_TARGET == HWY_SCALAR
constexpr ShuffleWidths kShuffleWidths{};
constexpr decltype(SimdRoutines::shuffle) shuffle = nullptr;
#else
constexpr ShuffleWidths kShuffleWidths{kVectorBytes,
                                       HWY_TARGET <= HWY_AVX3_DL ? kVectorBytes : kBlockBytes};

/// The bytes of a window that the indices name, and zeros for the skipped ones.
HWY_INLINE hn::Vec<Bytes> pick(const std::byte* window, hn::Vec<Bytes> indices) {
#if HWY_TARGET <= HWY_AVX3_DL
  // Highway 1.0.3 cannot look up bytes across blocks.
  return {_mm512_maskz_permutexvar_epi8(
      _mm512_testn_epi8_mask(indices.raw, hn::Set(Bytes(), kSkippedByte).raw), indices.raw,
      load_vector(Bytes(), window).raw)};
#else
  return hn::TableLookupBytesOr0(
      hn::LoadDup128(Bytes(), reinterpret_cast<const std::uint8_t*>(window)), indices);
#endif
}

/// Writes one vector of each of several periods, so that its tables stay in registers.
template <int kWindows>
void shuffle_vector(std::byte* out, const std::byte* in, const Shuffle::Window* windows,
                    const Loop& periods) {
  std::array<std::int64_t, kWindows> offsets;
  std::array<hn::Vec<Bytes>, kWindows> indices;
  HWY_UNROLL(16)
  for (int w = 0; w < kWindows; ++w) {
    offsets[w] = windows[w].offset;
    indices[w] = hn::LoadU(Bytes(), windows[w].indices.data());
  }
  const Loop loop = periods;
  HWY_UNROLL(2)
  for (std::int64_t i = 0; i < loop.size; ++i) {
    const std::byte* const from = in + i * loop.strides[1];
    auto v = pick(from + offsets[0], indices[0]);
    HWY_UNROLL(16)
    for (int w = 1; w < kWindows; ++w) v = hn::Or(v, pick(from + offsets[w], indices[w]));
    store_vector(v, Bytes(), out + i * loop.strides[0]);
  }
}

template <int... kFewer>
constexpr auto shuffles_by_windows(std::integer_sequence<int, kFewer...> /*counts*/) {
  return std::array{shuffle_vector<kFewer + 1>...};
}

void shuffle(std::byte* out, const std::byte* in, const Shuffle& tables, const Loop& periods) {
  static constexpr auto kByWindows =
      shuffles_by_windows(std::make_integer_sequence<int, kMaxWindows>());
  const Shuffle::Window* windows = tables.windows.data();
  for (const Shuffle::Vector& vector : tables.vectors) {
    kByWindows[vector.windows - 1](out + vector.offset, in, windows, periods);
    windows += vector.windows;
  }
}
#endif

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
