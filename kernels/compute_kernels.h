#pragma once

// Registers a back end's functions as the kernels that compute_ops.h describes.

#include <span>
#include <vector>

#include <stridemesh/kernels/element_op.h>
#include <stridemesh/kernels/reduce_op.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh::detail {

/// One function for a family of kernels, which `op` tells apart.
template <class Op>
using FamilyFunction = void (*)(Op op, std::span<const DenseTensor> tensors,
                                std::span<const Scalar> attributes);

/// Each serves the dtypes of the kinds that are noted.
struct ComputeFunctions {
  FamilyFunction<ElementOp> elementwise;  ///< As kElementOps says.
  FamilyFunction<ReduceOp> reduce;        ///< sum and prod: all kinds. amax and amin: kOrdered.
  FamilyFunction<ReduceOp> arg_reduce;    ///< argmax and argmin: kOrdered.
  KernelFunction matmul;                  ///< kNumbers.
  KernelFunction rand;                    ///< kFloats.
  KernelFunction randn;                   ///< kFloats.
  KernelFunction arange;                  ///< kReals.
  KernelFunction matmul_wide = nullptr;   ///< float16 and bfloat16. A back end may lack it.
};

/// `kernels`, and each function with its ops' names, dtypes and needs.
std::vector<Kernel> with_compute_kernels(std::vector<Kernel> kernels, DeviceType backend,
                                         const ComputeFunctions& functions);

}  // namespace stridemesh::detail
