#pragma once

// The inner loops that are written in Highway. No address here needs any alignment.

#include <stridemesh/kernels/cpu/lookahead.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail::cpu {

inline constexpr int kMaxPlanes = 4;

/// Element i of input row j goes to element j of output row i. Rows are contiguous, and are given
/// by their offsets, so that either side may span several dims.
struct Transpose {
  std::byte* out;
  const std::byte* in;
  std::span<const std::int64_t> out_rows;
  std::span<const std::int64_t> in_rows;
};

using Planes = std::array<std::byte*, kMaxPlanes>;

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

/// That instruction set, such as "AVX2"; "SCALAR" or "EMU128" where there are no vectors.
const char* simd_name();

/// The Highway targets that were built and that this CPU runs.
std::vector<std::int64_t> simd_targets();

/// For tests: makes simd() use one of simd_targets(), or the best again if `target` is 0.
void force_simd_target(std::int64_t target);

}  // namespace stridemesh::detail::cpu
