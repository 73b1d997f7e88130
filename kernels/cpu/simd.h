#pragma once

// The inner loops that are written in Highway. No address here needs any alignment.

#include <bit>

#include <stridemesh/kernels/cpu/lookahead.h>
#include <stridemesh/kernels/cpu/shuffle.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail::cpu {

inline constexpr int kMaxPlanes = 4;

/// Where the rows of one side of a transpose start. Either `offsets` lists them all, so that they
/// may span several dims, or they are `stride` apart and it lists as many as a line has elements.
struct RowStarts {
  std::int64_t count;
  const std::int64_t* offsets;
  std::int64_t stride;  ///< 0 if all are listed.

  /// The rows from `first` on are at these offsets from `first * stride`.
  const std::int64_t* from(std::int64_t first) const {
    return stride == 0 ? offsets + first : offsets;
  }
  std::int64_t start(std::int64_t row) const { return row * stride + *from(row); }
};

/// Element i of input row j goes to element j of output row i. Rows are contiguous.
struct Transpose {
  std::byte* out;
  const std::byte* in;
  RowStarts out_rows;
  RowStarts in_rows;
  Loop batch;    ///< Steps from one such matrix to the next.
  bool streams;  ///< Whether to bypass the cache. The output rows are then whole lines.
};

/// Two loops over pieces that are contiguous on both sides.
struct PieceLoops {
  std::int64_t bytes;
  Loop inner;
  Loop outer;
};

using Planes = std::array<std::byte*, kMaxPlanes>;

/// How many elements apart a stride puts its elements, if split and merge take that. Else 0.
inline int ways_of(std::int64_t stride, std::int64_t size) {
  return stride >= 2 * size && stride <= kMaxPlanes * size && stride % size == 0
             ? static_cast<int>(stride / size)
             : 0;
}

/// A call to a routine along a row pays from this many elements.
inline constexpr std::int64_t kShortestVectorRow = 16;

/// Moves of elements of one size. `out` is contiguous.
struct Moves {
  /// `in` is the first element to be read, which has the highest address.
  void (*reverse)(std::byte* out, const std::byte* in, std::int64_t count);
  void (*repeat)(std::byte* out, const std::byte* in, std::int64_t count);
  void (*transpose)(const Transpose& job, Lookahead& ahead);
  /// planes[p][i] = packed[i * ways + p], for 2 to 4 ways. Null planes are skipped.
  void (*split)(const Planes& planes, const std::byte* packed, int ways, std::int64_t count);
  /// The inverse of split, from all planes.
  void (*merge)(std::byte* packed, const Planes& planes, int ways, std::int64_t count);
};

/// Computes `count` elements of operand 0 from the others. All are contiguous.
using RowFunction = void (*)(const Pointers& rows, std::int64_t count);

/// The steps of a sum of narrow floats that is carried in float32. Each is operand 0 = operand 1 +
/// operand 2, where the term is narrow and the sum is narrow only at its two ends.
struct NarrowSums {
  RowFunction only;
  RowFunction first;
  RowFunction middle;
  RowFunction last;
};

/// The two passes of quantizing a row of floats.
struct Quantizing {
  /// As the bits of a float32, whose order is that of the magnitudes, with NaN last.
  std::int32_t (*largest_magnitude)(const std::byte* in, std::int64_t count);
  /// Writes float8_e4m3fn.
  void (*divide)(std::byte* out, const std::byte* in, std::int64_t count, float scale);
};

struct SimdRoutines {
  /// For elements of 1, 2, 4, 8 and 16 bytes.
  std::array<Moves, 5> moves;

  void (*copy_pieces)(std::byte* out, const std::byte* in, const PieceLoops& job, Lookahead& ahead);
  /// Null where there are no vectors.
  void (*shuffle)(std::byte* out, const std::byte* in, const Shuffle& tables, const Loop& periods);
  ShuffleWidths shuffle_widths;

  /// A memcpy that writes whole cache lines past the cache.
  void (*stream)(std::byte* out, const std::byte* in, std::int64_t bytes, Lookahead& ahead);
  /// Orders this thread's streamed writes before its later ones.
  void (*end_streaming)();

  /// Casts between float32 and a narrower float.
  RowFunction (*widen)(DType from);
  RowFunction (*narrow)(DType to);
  NarrowSums (*narrow_sums)(DType dtype);
  /// For float32 and float64.
  RowFunction (*combine)(DType dtype, ReduceOp op);
  /// For float16, bfloat16 and float32.
  Quantizing (*quantizing)(DType from);

  /// The sum of `count` 32-bit words, each times its weight, modulo 2^64.
  std::uint64_t (*weighted_sum)(const std::byte* words, const std::uint32_t* weights,
                                std::int64_t count);
};

/// The routines for the best instruction set that this CPU has.
const SimdRoutines& simd();

inline const Moves& moves_of(std::int64_t element_bytes) {
  return simd().moves[std::countr_zero(static_cast<std::uint64_t>(element_bytes))];
}

/// That instruction set, such as "AVX2"; "SCALAR" or "EMU128" where there are no vectors.
const char* simd_name();

/// The Highway targets that were built and that this CPU runs.
std::vector<std::int64_t> simd_targets();

/// For tests: makes simd() use one of simd_targets(), or the best again if `target` is 0.
void force_simd_target(std::int64_t target);

}  // namespace stridemesh::detail::cpu
