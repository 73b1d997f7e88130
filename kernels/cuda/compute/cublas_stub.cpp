// Stands in for cuBLAS where the toolkit lacks it.

#include <stridemesh/kernels/cuda/compute/cublas.h>

namespace stridemesh::detail::cuda {

void cublas_matmul(std::span<const DenseTensor> /*tensors*/) {
  fail<DeviceError>("matmul", "this build has no cuBLAS; add it to the CUDA toolkit and rebuild");
}

}  // namespace stridemesh::detail::cuda
