#pragma once

#include <span>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail::cuda {

/// The matmul kernel for floats and complex numbers, and matmul_wide. The first call loads cuBLAS.
void cublas_matmul(std::span<const DenseTensor> tensors);

}  // namespace stridemesh::detail::cuda
