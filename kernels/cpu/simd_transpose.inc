// Part of simd.cpp: transposes in registers.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
/// Shuffles are cheap only within blocks of this many bytes.
constexpr int kBlockBytes = 16;

/// Transposes the square that each block of the vectors holds. One perfect shuffle of rows and
/// lanes rotates the bits of an element's position by one, so log2(kSide) of them swap the two.
template <std::size_t kRemaining, class D, std::size_t kSide>
HWY_INLINE void transpose_squares(D d, std::array<hn::Vec<D>, kSide>& v) {
  if constexpr (kRemaining > 1) {
    const std::array<hn::Vec<D>, kSide> old = v;
    HWY_UNROLL(8)
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      v[2 * i] = hn::InterleaveLower(d, old[i], old[i + kSide / 2]);
      v[2 * i + 1] = hn::InterleaveUpper(d, old[i], old[i + kSide / 2]);
    }
    transpose_squares<kRemaining / 2>(d, v);
  }
}

/// Reads kBytes from each of a square's input rows, and writes one block to each output row.
template <int kSize, int kBytes>
HWY_INLINE void transpose_patch(std::byte* out, const std::int64_t* out_rows, const std::byte* in,
                                const std::int64_t* in_rows) {
  constexpr std::size_t kSide = std::min(kBytes, kBlockBytes) / kSize;
  const hn::FixedTag<LaneOf<kSize>, kBytes / sizeof(LaneOf<kSize>)> d;
  const hn::FixedTag<LaneOf<kSize>, kSide * kSize / sizeof(LaneOf<kSize>)> block;
  std::array<hn::Vec<decltype(d)>, kSide> v;
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kSide; ++i) v[i] = load_vector(d, in + in_rows[i]);
  transpose_squares<kSide>(d, v);
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < kSide; ++i) {
    if constexpr (kBytes <= kBlockBytes) {
      store_vector(v[i], block, out + out_rows[i]);
    } else {
      store_vector(hn::LowerHalf(block, v[i]), block, out + out_rows[i]);
      store_vector(hn::UpperHalf(block, v[i]), block, out + out_rows[i + kSide]);
    }
  }
}

/// Goes down the input in strips of one cache line. A last patch overlaps the one before it.
template <int kSize, int kBytes>
void transpose_patches(const Transpose job, Lookahead& ahead) {
  constexpr std::int64_t kDown = std::min(kBytes, kBlockBytes) / kSize;
  constexpr std::int64_t kAcross = kBytes / kSize;
  constexpr std::int64_t kStrip = kCacheLine / kSize;
  constexpr std::int64_t kBurst = std::max<std::int64_t>(kDown, 8);
  const std::int64_t height = std::ssize(job.in_rows);
  const std::int64_t width = std::ssize(job.out_rows);
  for (std::int64_t strip = 0; strip < width; strip += kStrip) {
    const std::int64_t end = std::min(strip + kStrip, width);
    for (std::int64_t down = 0; down < height; down += kDown) {
      if (down % kBurst == 0) ahead.advance(kBurst * (end - strip) * kSize);
      const std::int64_t row = std::min(down, height - kDown);
      for (std::int64_t across = strip; across < end; across += kAcross) {
        const std::int64_t column = std::min(across, width - kAcross);
        transpose_patch<kSize, kBytes>(job.out + row * kSize, &job.out_rows[column],
                                       job.in + column * kSize, &job.in_rows[row]);
      }
    }
  }
}
#endif

template <int kSize>
void transpose(const Transpose& job, Lookahead& ahead) {
#if HWY_TARGET != HWY_SCALAR
  const std::int64_t in_row_bytes = std::ssize(job.out_rows) * kSize;
  const std::int64_t shorter = std::min(in_row_bytes, std::ssize(job.in_rows) * kSize);
  if (shorter >= kBlockBytes) {
    if (in_row_bytes >= kVectorBytes) return transpose_patches<kSize, kVectorBytes>(job, ahead);
    return transpose_patches<kSize, kBlockBytes>(job, ahead);
  }
  if constexpr (kSize <= 2) {
    if (shorter >= 8) return transpose_patches<kSize, 8>(job, ahead);
  }
  if constexpr (kSize == 1) {
    if (shorter >= 4) return transpose_patches<kSize, 4>(job, ahead);
  }
#endif
  const std::byte* column = job.in;
  for (const std::int64_t out_row : job.out_rows) {
    ahead.advance(std::ssize(job.in_rows) * kSize);
    std::byte* to = job.out + out_row;
    for (const std::int64_t in_row : job.in_rows) {
      std::memcpy(to, column + in_row, kSize);
      to += kSize;
    }
    column += kSize;
  }
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
