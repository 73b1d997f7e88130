#pragma once

// The inner loops of the compute kernels. Only they depend on the element type.

#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/kernels/random_stream.h>

namespace stridemesh::detail::cpu {

/// Rows of contiguous elements.
struct Rows {
  const std::byte* data;
  std::int64_t stride;  ///< In bytes.
  std::int64_t count;
  std::int64_t length;
};

/// Reduces rows that are not empty: each row to one element of `out`, or each column.
using FoldFunction = void (*)(std::byte* out, const Rows& rows);

struct Folds {
  FoldFunction each_row;
  FoldFunction each_column;
  RowFunction combine;
};

/// The steps of argmax or argmin, whose best values are carried in accumulator_of() their dtype.
struct ArgLoops {
  /// Takes over each later value that beats the best so far, with its place.
  void (*keep_best)(std::byte* best, std::int64_t* places, const std::byte* later,
                    const std::int64_t* later_places, std::int64_t count);
  /// The first of `count` elements that is `best`, or is NaN. There must be one.
  std::int64_t (*locate)(const std::byte* in, std::int64_t stride, std::int64_t count,
                         const std::byte* best);
};

struct RandomLoops {
  /// The elements of `count` blocks from `first` on, at most kRandomBlocks.
  void (*blocks)(std::byte* out, std::uint64_t seed, std::uint64_t first, std::int64_t count);
  /// The elements with the numbers first, first + step, ...
  void (*elements)(std::byte* out, std::uint64_t seed, std::uint64_t first, std::uint64_t step,
                   std::int64_t count);
};
inline constexpr std::int64_t kRandomBlocks = 128;

/// arange_value() of `count` numbers from `first` on.
template <class T>
using RangeFunction = void (*)(T* out, T start, T step, std::int64_t first, std::int64_t count);

/// One row of attention's scores, whose count is a multiple of kScoreLanes.
struct ScoreLoops {
  /// Raises `largest` to the largest score, and writes exp(score - largest). Returns their sum.
  float (*weights)(float* row, std::int64_t count, float& largest);
  /// Turns scores into weights, and the weights' gradients in `drow` into those of the scores.
  void (*gradients)(float* row, float* drow, std::int64_t count, float largest, float total,
                    float delta);
};
inline constexpr std::int64_t kScoreLanes = 16;

// Loops for any CPU. None computes in a narrow float, but `where` moves them.

RowFunction plain_row(ElementOp op, DType dtype);
/// For sum and prod in a sum_dtype_of(), and max and min of reals.
Folds plain_folds(ReduceOp op, DType dtype);
ArgLoops arg_loops(ReduceOp op, DType dtype);

/// The loops that gain from a better instruction set. The random ones take float32 and float64.
struct VectorLoops {
  RowFunction (*row)(ElementOp op, DType dtype);
  /// A row of one float32 or float64 input, or null if pow has no shortcut for this exponent.
  RowFunction (*power)(double exponent, DType dtype);
  Folds (*folds)(ReduceOp op, DType dtype);
  RandomLoops (*random)(RandomLaw distribution, DType dtype);
  RangeFunction<std::int64_t> integer_range;
  RangeFunction<double> real_range;
  ScoreLoops scores;
};

/// The best loops for this CPU, which are the plain ones where it has no better.
const VectorLoops& vector_loops();

}  // namespace stridemesh::detail::cpu
