// Runs the elementwise kernels on the GPU. They are the slowest to compile, so they stand alone.

#include <stridemesh/kernels/cuda/compute/elementwise.h>
#include <stridemesh/kernels/cuda/compute/kernels.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail::cuda {

void elementwise_on_gpu(ElementOp op, std::span<const DenseTensor> tensors,
                        std::span<const Scalar> attributes) {
  const GpuLauncher launcher(info_of(op).name, tensors);
  launch_elementwise(op, tensors, attributes, launcher);
}

}  // namespace stridemesh::detail::cuda
