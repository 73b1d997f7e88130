// Runs the kernels of this folder on the GPU.

#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/checksum.h>
#include <stridemesh/kernels/cuda/compute/kernels.h>
#include <stridemesh/kernels/cuda/copy.h>
#include <stridemesh/kernels/cuda/launcher.cuh>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail {
namespace cuda {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

void copy_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("copy", tensors);
  launch_copy(tensors[0], tensors[1], launcher);
}

void cast_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("cast", tensors);
  launch_cast(tensors[0], tensors[1], launcher);
}

void fill_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("fill", tensors);
  launch_fill(tensors[0], attributes[0], launcher);
}

void combine_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("combine", tensors);
  launch_combine(tensors, static_cast<ReduceOp>(attributes[0].to<int>()), launcher);
}

void checksum_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("checksum", tensors);
  launch_checksum(tensors[0], tensors[1], launcher);
}

}  // namespace
}  // namespace cuda

std::vector<Kernel> cuda_kernels() {
  std::vector<Kernel> kernels = with_index_kernels(
      builtin_kernels(DeviceType::cuda, {cuda::copy_on_gpu, cuda::cast_on_gpu, cuda::fill_on_gpu,
                                         cuda::combine_on_gpu, cuda::checksum_on_gpu}),
      DeviceType::cuda, cuda_index_functions());
  return with_compute_kernels(std::move(kernels), DeviceType::cuda, cuda::compute_functions());
}

}  // namespace stridemesh::detail
