#pragma once

#include <stridemesh/kernels/compute_kernels.h>

namespace stridemesh::detail::cuda {

void elementwise_on_gpu(ElementOp op, std::span<const DenseTensor> tensors,
                        std::span<const Scalar> attributes);

ComputeFunctions compute_functions();

}  // namespace stridemesh::detail::cuda
