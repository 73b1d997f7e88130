// Part of simd.cpp: transposes in registers. The unit is a square whose rows are as long as a
// cache line, so that each line is read once and written once, whatever sets the rows fall in.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
/// Transposes the square that each block of the vectors holds. One perfect shuffle of rows and
/// lanes rotates the bits of an element's position by one, so log2(kSide) of them swap the two.
template <std::size_t kRemaining, class D, std::size_t kSide>
HWY_INLINE void transpose_within_blocks(D d, std::array<hn::Vec<D>, kSide>& v) {
  if constexpr (kRemaining > 1) {
    std::array<hn::Vec<D>, kSide> next;
    HWY_UNROLL(8)
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      next[2 * i] = hn::InterleaveLower(d, v[i], v[i + kSide / 2]);
      next[2 * i + 1] = hn::InterleaveUpper(d, v[i], v[i + kSide / 2]);
    }
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < kSide; ++i) v[i] = next[i];
    transpose_within_blocks<kRemaining / 2>(d, v);
  }
}

/// Block b of vector i changes places with block i of vector b.
template <class D, std::size_t kBlocks>
HWY_INLINE void transpose_blocks([[maybe_unused]] D d, std::array<hn::Vec<D>, kBlocks>& v) {
  if constexpr (kBlocks == 2) {
    v = {hn::ConcatLowerLower(d, v[1], v[0]), hn::ConcatUpperUpper(d, v[1], v[0])};
  }
#if HWY_TARGET <= HWY_AVX3
  if constexpr (kBlocks == 4) {
    // Highway 1.0.3 has no op that takes the even or the odd blocks of two vectors.
    for (int round = 0; round < 2; ++round) {
      v = {hn::Vec<D>{_mm512_shuffle_i32x4(v[0].raw, v[1].raw, 0x88)},
           hn::Vec<D>{_mm512_shuffle_i32x4(v[2].raw, v[3].raw, 0x88)},
           hn::Vec<D>{_mm512_shuffle_i32x4(v[0].raw, v[1].raw, 0xDD)},
           hn::Vec<D>{_mm512_shuffle_i32x4(v[2].raw, v[3].raw, 0xDD)}};
    }
  }
#endif
}

/// Transposes a square with rows of kRowBytes. A row is kParts vectors of kBlocks blocks.
template <int kSize, int kRowBytes, bool kStreams>
HWY_INLINE void transpose_square(std::byte* out, const std::int64_t* out_rows, const std::byte* in,
                                 const std::int64_t* in_rows, Lookahead& ahead) {
  constexpr int kBytes = std::min<int>(kRowBytes, kVectorBytes);
  constexpr int kParts = kRowBytes / kBytes;
  constexpr int kBlocks = std::max(kBytes / kBlockBytes, 1);
  constexpr int kSide = kBytes / kBlocks / kSize;
  const hn::FixedTag<LaneOf<kSize>, kBytes / sizeof(LaneOf<kSize>)> d;
  using Vector = hn::Vec<decltype(d)>;

  // The prefetches of a large square, all at once, would stall its loads.
  constexpr int kSquareBytes = kRowBytes * kRowBytes / kSize;
  constexpr bool kIsLarge = kSquareBytes > 1024;
  if (!kIsLarge) ahead.advance(kSquareBytes);

  std::array<std::array<std::array<Vector, kSide>, kParts>, kParts * kBlocks> bands;
  HWY_UNROLL(4)
  for (int band = 0; band < kParts * kBlocks; ++band) {
    if (kIsLarge) ahead.advance(kSquareBytes / 2 / (kParts * kBlocks));
    HWY_UNROLL(4)
    for (int part = 0; part < kParts; ++part) {
      HWY_UNROLL(16)
      for (int i = 0; i < kSide; ++i) {
        bands[band][part][i] = load_vector(d, in + in_rows[band * kSide + i] + part * kBytes);
      }
      transpose_within_blocks<kSide>(d, bands[band][part]);
    }
  }
  HWY_UNROLL(4)
  for (int part = 0; part < kParts; ++part) {
    HWY_UNROLL(4)
    for (int i = 0; i < kSide; ++i) {
      if (kIsLarge && i % 4 == 0) ahead.advance(kSquareBytes / 2 / (kParts * kSide / 4));
      std::array<std::array<Vector, kBlocks>, kParts> rows;
      HWY_UNROLL(4)
      for (int p = 0; p < kParts; ++p) {
        HWY_UNROLL(4)
        for (int b = 0; b < kBlocks; ++b) rows[p][b] = bands[p * kBlocks + b][part][i];
        transpose_blocks(d, rows[p]);
      }
      HWY_UNROLL(4)
      for (int b = 0; b < kBlocks; ++b) {
        std::byte* const row = out + out_rows[(part * kBlocks + b) * kSide + i];
        HWY_UNROLL(4)
        for (int p = 0; p < kParts; ++p) write_vector<kStreams>(rows[p][b], d, row + p * kBytes);
      }
    }
  }
}

template <class D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const std::byte* in, const std::int64_t* rows, int apart) {
  constexpr int kBlocks = sizeof(hn::Vec<D>) / kBlockBytes;
  if constexpr (kBlocks == 1) {
    return load_vector(d, in + rows[0]);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, in, rows + kBlocks / 2 * apart, apart),
                       load_blocks(half, in, rows, apart));
  }
}

template <class D>
HWY_INLINE void store_blocks(hn::Vec<D> v, D d, std::byte* out, const std::int64_t* rows,
                             int apart) {
  constexpr int kBlocks = sizeof(hn::Vec<D>) / kBlockBytes;
  if constexpr (kBlocks == 1) {
    store_vector(v, d, out + rows[0]);
  } else {
    const hn::Half<D> half;
    store_blocks(hn::LowerHalf(half, v), half, out, rows, apart);
    store_blocks(hn::UpperHalf(half, v), half, out, rows + kBlocks / 2 * apart, apart);
  }
}

/// For a thin matrix: the rows of one side are a block long, and those of the other a vector.
template <int kSize, bool kThinInput>
HWY_INLINE void transpose_strip(std::byte* out, const std::int64_t* out_rows, const std::byte* in,
                                const std::int64_t* in_rows) {
  constexpr int kSide = kBlockBytes / kSize;
  const hn::ScalableTag<LaneOf<kSize>> d;
  std::array<hn::Vec<decltype(d)>, kSide> v;
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) {
    v[i] = kThinInput ? load_blocks(d, in, in_rows + i, kSide) : load_vector(d, in + in_rows[i]);
  }
  transpose_within_blocks<kSide>(d, v);
  HWY_UNROLL(16)
  for (int i = 0; i < kSide; ++i) {
    kThinInput ? store_vector(v[i], d, out + out_rows[i])
               : store_blocks(v[i], d, out, out_rows + i, kSide);
  }
}

/// Where the second patch along a row starts: at the start of a line, if that serves every row
/// and the row is long enough to pay for the overlap.
HWY_INLINE std::int64_t second_patch(const std::byte* first, const RowStarts& rows,
                                     std::int64_t bytes, std::int64_t patch) {
  const std::int64_t step = rows.count > 1 ? rows.offsets[1] : 0;
  const std::int64_t past = reinterpret_cast<std::intptr_t>(first) % patch;
  return step % patch == 0 && bytes >= 4 * patch ? patch - past : patch;
}

/// Covers the matrix with patches of kOutBytes by kInBytes. Those at the edges overlap others.
template <int kSize, int kOutBytes, int kInBytes, bool kStreams = false>
HWY_NOINLINE void transpose_patches(const Transpose& whole, Lookahead& ahead) {
  constexpr std::int64_t kDown = kOutBytes / kSize;
  constexpr std::int64_t kAcross = kInBytes / kSize;
  const Transpose job = whole;
  const std::int64_t last_row = job.in_rows.count - kDown;
  const std::int64_t last_column = job.out_rows.count - kAcross;
  const std::int64_t second_row = std::max<std::int64_t>(
      second_patch(job.out, job.out_rows, job.in_rows.count * kSize, kOutBytes) / kSize, 1);
  const std::int64_t second_column = std::max<std::int64_t>(
      second_patch(job.in, job.in_rows, job.out_rows.count * kSize, kInBytes) / kSize, 1);
  for (std::int64_t matrix = 0; matrix < job.batch.size; ++matrix) {
    for (std::int64_t column = 0, across = second_column;; across += kAcross) {
      std::byte* const out = job.out + matrix * job.batch.strides[0] + column * job.out_rows.stride;
      const std::byte* const in = job.in + matrix * job.batch.strides[1] + column * kSize;
      const std::int64_t* const out_rows = job.out_rows.from(column);
      for (std::int64_t row = 0, down = second_row;; down += kDown) {
        std::byte* const to = out + row * kSize;
        const std::byte* const from = in + row * job.in_rows.stride;
        if constexpr (kOutBytes == kInBytes) {
          transpose_square<kSize, kOutBytes, kStreams>(to, out_rows, from, job.in_rows.from(row),
                                                       ahead);
        } else {
          ahead.advance(kAcross * kOutBytes);
          transpose_strip<kSize, kInBytes == kBlockBytes>(to, out_rows, from,
                                                          job.in_rows.from(row));
        }
        if (row == last_row) break;
        row = std::min(down, last_row);
      }
      if (column == last_column) break;
      column = std::min(across, last_column);
    }
  }
}
#endif

/// Takes the largest patches that fit.
template <int kSize>
void transpose(const Transpose& job, Lookahead& ahead) {
#if HWY_TARGET != HWY_SCALAR
  const std::int64_t out_bytes = job.in_rows.count * kSize;
  const std::int64_t in_bytes = job.out_rows.count * kSize;
  const auto [shorter, longer] = std::minmax(out_bytes, in_bytes);
  if (shorter >= kCacheLine) {
    return job.streams ? transpose_patches<kSize, kCacheLine, kCacheLine, true>(job, ahead)
                       : transpose_patches<kSize, kCacheLine, kCacheLine>(job, ahead);
  }
  if constexpr (kVectorBytes > kBlockBytes) {
    if (shorter >= kBlockBytes && longer >= kVectorBytes) {
      return in_bytes == shorter ? transpose_patches<kSize, kVectorBytes, kBlockBytes>(job, ahead)
                                 : transpose_patches<kSize, kBlockBytes, kVectorBytes>(job, ahead);
    }
  }
  if constexpr (kVectorBytes == kCacheLine) {
    if (shorter >= kCacheLine / 2) {
      return transpose_patches<kSize, kCacheLine / 2, kCacheLine / 2>(job, ahead);
    }
  }
  if (shorter >= kBlockBytes) return transpose_patches<kSize, kBlockBytes, kBlockBytes>(job, ahead);
  if constexpr (kSize <= 2) {
    if (shorter >= 8) return transpose_patches<kSize, 8, 8>(job, ahead);
  }
  if constexpr (kSize == 1) {
    if (shorter >= 4) return transpose_patches<kSize, 4, 4>(job, ahead);
  }
#endif
  for (std::int64_t matrix = 0; matrix < job.batch.size; ++matrix) {
    for (std::int64_t column = 0; column < job.out_rows.count; ++column) {
      std::byte* const out = job.out + matrix * job.batch.strides[0] + job.out_rows.start(column);
      const std::byte* const in = job.in + matrix * job.batch.strides[1] + column * kSize;
      ahead.advance(job.in_rows.count * kSize);
      for (std::int64_t row = 0; row < job.in_rows.count; ++row) {
        std::memcpy(out + row * kSize, in + job.in_rows.start(row), kSize);
      }
    }
  }
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
