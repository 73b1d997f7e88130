#pragma once

// Splits a reduction into tiles. The tiling fixes the order of every sum, so it follows from shapes
// and strides alone.

#include <stridemesh/kernels/cpu/walk.h>

namespace stridemesh::detail::cpu {

/// The most results that one tile has, in bytes and in elements.
inline constexpr std::int64_t kMaxResultBytes = 8 << 10;
inline constexpr std::int64_t kMaxResults = 2048;

/// Loops that are walked in pieces: a range of the first loop, at one position of the others.
/// Operand 0 is the output, with strides in elements, and operand 1 the input, in bytes.
struct LoopPieces {
  struct Piece {
    std::int64_t out;
    std::int64_t in;
    std::int64_t begin;  ///< In the first loop.
    std::int64_t size;
  };

  LoopPlan walk;
  std::int64_t extent = 1;
  std::int64_t per_loop = 1;  ///< How many pieces the first loop has.
  std::int64_t count = 1;

  const Loop& first() const { return walk.loops[0]; }
  Piece operator[](std::int64_t index) const;
};

/// A tile is one piece of the kept loops by one piece of the reduced loops.
struct ReducePlan {
  LoopPieces kept;
  LoopPieces reduced;
  bool along_reduced = false;  ///< Whether vectors run along the first reduced loop, or kept one.
};

/// For an input that is not empty, whose results are carried in `carried`.
ReducePlan plan_reduction(const DenseTensor& out, const DenseTensor& in, DType carried);

}  // namespace stridemesh::detail::cpu
