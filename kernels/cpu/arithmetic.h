#pragma once

// The row kernels of cast and combine, for every dtype.

#include <stridemesh/kernels/cpu/elementwise.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail::cpu {

RowKernel cast_rows(DType to, DType from);

/// The output may be exactly one of the inputs.
RowKernel combine_rows(DType dtype, ReduceOp op);

}  // namespace stridemesh::detail::cpu
