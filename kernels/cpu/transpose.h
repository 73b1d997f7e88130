#pragma once

// Copies in which the two sides are contiguous along different loops.

#include <stridemesh/kernels/cpu/lookahead.h>

namespace stridemesh::detail::cpu {

/// Copies `tile`, given also as the `plan` of a transpose or an interleave, which it uses up. With
/// `streams` the output bypasses the cache, and its rows must be whole lines.
void copy_transposed(const LoopPlan& tile, CopyPlan& plan, bool streams, Lookahead& ahead);

}  // namespace stridemesh::detail::cpu
