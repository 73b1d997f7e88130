#pragma once

// The CPU's functions for the kernels of compute_ops.h.

#include <stridemesh/kernels/compute_ops.h>

namespace stridemesh::detail::cpu {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

void elementwise_kernel(ElementOp op, Tensors tensors, Attributes attributes);
void reduce_kernel(ReduceOp op, Tensors tensors, Attributes attributes);
void arg_reduce_kernel(ReduceOp op, Tensors tensors, Attributes attributes);
void matmul_kernel(Tensors tensors, Attributes attributes);
void rand_kernel(Tensors tensors, Attributes attributes);
void randn_kernel(Tensors tensors, Attributes attributes);
void arange_kernel(Tensors tensors, Attributes attributes);

}  // namespace stridemesh::detail::cpu
