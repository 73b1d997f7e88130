#pragma once

// Chooses how much of each loop goes into one tile.

#include <stridemesh/kernels/cpu/walk.h>

namespace stridemesh::detail::cpu {

/// The memory that one operand touches: equal runs of adjacent cache lines.
struct Footprint {
  std::int64_t begin = 0;  ///< Of the first run, from the operand's pointer.
  std::int64_t run_bytes = 0;
  /// The loops that step from run to run, shortest step first.
  boost::container::static_vector<std::size_t, kMaxDims + 1> outer;
};

Footprint footprint_of(const LoopPlan& tile, int operand);

/// The first tile of `plan`: the same loops, shortened until each operand takes at most
/// `max_bytes` of cache, while the runs of all operands stay as long as they can.
LoopPlan first_tile(const LoopPlan& plan, std::int64_t max_bytes);

}  // namespace stridemesh::detail::cpu
