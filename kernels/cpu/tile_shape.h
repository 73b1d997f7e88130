#pragma once

// Chooses how much of each loop goes into one tile.

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/cpu/walk.h>

namespace stridemesh::detail::cpu {

using LoopOrder = boost::container::static_vector<std::size_t, kMaxDims + 1>;

/// The memory that one operand touches: equal runs of adjacent cache lines.
struct Footprint {
  std::int64_t begin = 0;  ///< Of the first run, from the operand's pointer.
  std::int64_t run_bytes = 0;
  LoopOrder outer;  ///< The loops that step from run to run, shortest step first.
};

Footprint footprint_of(const LoopPlan& tile, int operand);

/// How much cache one operand of a tile may take.
struct TileBytes {
  std::int64_t enough;  ///< If all runs are long.
  std::int64_t usual;
  std::int64_t most;  ///< If some are very short.
};

/// The first tile of `plan`: the same loops, shortened until each operand is within the limits,
/// while the runs of all operands stay as long as they can.
LoopPlan first_tile(const LoopPlan& plan, TileBytes limits);

/// The order in which tiles follow each other, innermost loop first. It continues the shortest
/// runs that are read: stepping across them would keep hitting the same cache sets.
LoopOrder tile_order(const LoopPlan& tile);

}  // namespace stridemesh::detail::cpu
