#pragma once

// Turns "for every index of these tensors" into as few loops as it takes, for CPU and GPU alike.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

inline constexpr int kMaxOperands = 4;

/// Nested loops over operands of one shape. Operand 0 is the output. Loop 0 is the innermost, and
/// loops are sorted by the output's stride, which is never negative. There is at least one loop.
struct LoopPlan {
  struct Loop {
    std::int64_t size = 1;
    std::array<std::int64_t, kMaxOperands> strides{};  ///< In bytes.
  };

  int operands = 0;
  std::array<std::byte*, kMaxOperands> data{};  ///< Where each operand's walk starts.
  std::array<std::int64_t, kMaxOperands> element_bytes{};
  boost::container::static_vector<Loop, kMaxDims + 1> loops;

  std::int64_t count() const;
};

/// Drops dims of size 1, walks the output forwards, sorts by its strides and merges what it can.
/// An empty tensor gives one loop of size 0.
LoopPlan plan_loops(std::span<const DenseTensor> tensors);

/// Drops loops of size 1 and joins neighbours that continue each other in every operand.
void merge_loops(LoopPlan& plan);

enum class CopyClass : std::uint8_t {
  runs,        ///< Loop 0 is contiguous on both sides.
  reversed,    ///< Loop 0 is contiguous on both sides, and the input runs backwards.
  transpose,   ///< The output is contiguous along loop 0, the input (either way) along loop 1.
  interleave,  ///< As transpose, with at most 4 elements in one of the two loops.
  general,
};

/// A copy moves bytes, not dtypes: its elements have 1, 2, 4, 8 or 16 bytes and are aligned only
/// as far as their address says.
struct CopyPlan : LoopPlan {
  CopyClass kind = CopyClass::general;
};

/// plan_loops, after which a short contiguous innermost loop becomes one wider element, and the
/// input's contiguous loop moves to place 1 for a transpose.
CopyPlan plan_copy(const DenseTensor& out, const DenseTensor& in);
CopyPlan plan_copy(const LoopPlan& loops);

}  // namespace stridemesh::detail
