// Runs the fused layers on the GPU.

#include <stridemesh/kernels/cuda/compute/layers.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail {

void layers::run_on_gpu(std::string_view op, const Job& job, std::span<const DenseTensor> tensors) {
  const cuda::GpuLauncher launcher(op, tensors);
  cuda::launch_layer(job, launcher);
}

}  // namespace stridemesh::detail
