#pragma once

// The strided copy. Its plans have two operands with elements of one size.

#include <stridemesh/kernels/cpu/lookahead.h>

namespace stridemesh::detail::cpu {

void copy(const LoopPlan& plan);

/// The copy of a tile, on this thread and through the cache.
void copy_tile(const LoopPlan& tile, Lookahead& ahead);

}  // namespace stridemesh::detail::cpu
