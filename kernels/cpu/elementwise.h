#pragma once

// Runs a function of contiguous rows on operands with any strides.

#include <functional>

#include <stridemesh/kernels/cpu/walk.h>

namespace stridemesh::detail::cpu {

/// Computes `count` elements of operand 0 from the others. All are contiguous.
using RowKernel = std::function<void(const Pointers& rows, std::int64_t count)>;

/// Operands without contiguous rows go through the strided copy, a tile at a time.
void map_rows(const LoopPlan& plan, const RowKernel& kernel);

}  // namespace stridemesh::detail::cpu
