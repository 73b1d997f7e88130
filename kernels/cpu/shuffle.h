#pragma once

// Copies whose pattern is finer than a vector, such as batches of 3x3 matrices or RGB to BGR. Each
// output vector is picked out of a few windows of the input, by tables of byte indices.

#include <vector>

#include <stridemesh/kernels/cpu/lookahead.h>

namespace stridemesh::detail::cpu {

inline constexpr int kMaxWindows = 12;

/// An index that takes nothing from its window.
inline constexpr std::uint8_t kSkippedByte = 0x80;

/// What one instruction can do: fill a vector with any bytes of a window.
struct ShuffleWidths {
  int vector;
  int window;

  bool operator==(const ShuffleWidths&) const = default;
};

/// The tables for one period: the loops inside `loop` and `steps` steps of it, whose output is
/// contiguous. A last vector overlaps the one before it, as does a last period.
struct Shuffle {
  struct Window {
    std::int64_t offset;  ///< From the period's input.
    std::array<std::uint8_t, kCacheLine> indices;
  };
  struct Vector {
    std::int64_t offset;  ///< From the period's output.
    int windows;
  };

  std::size_t loop = 0;
  std::int64_t steps = 0;
  std::int64_t bytes = 0;
  std::vector<Vector> vectors;
  std::vector<Window> windows;  ///< Those of each vector in turn.
};

/// Copies `plan` if that takes at most one window for each `bytes_a_window` of the output. Windows
/// may cover the gaps between the input's elements, but never reach past the first or the last.
bool try_shuffle(const LoopPlan& plan, std::int64_t bytes_a_window, Lookahead& ahead);

}  // namespace stridemesh::detail::cpu
