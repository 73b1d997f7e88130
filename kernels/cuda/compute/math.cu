#include <stridemesh/kernels/cuda/compute/math_kernel.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail {

void math_on_gpu(MathOp op, std::span<const DenseTensor> tensors, std::span<const Scalar> numbers) {
  const cuda::GpuLauncher launcher("math", tensors);
  cuda::launch_math(op, tensors, numbers, launcher);
}

}  // namespace stridemesh::detail
