// Runs the kernels of this folder on the GPU.

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/checksum.h>
#include <stridemesh/kernels/cuda/copy.h>

namespace stridemesh::detail {
namespace cuda {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

// __grid_constant__ lets threads index the arguments where they lie, without a private copy.
template <class Body>
__global__ void __launch_bounds__(kThreads) run_threads(const __grid_constant__ Body body) {
  if constexpr (Body::kSharedBytes == 0) {
    body.run({blockIdx.x, threadIdx.x, nullptr});
  } else {
    __shared__ alignas(kWordBytes) std::byte shared[Body::kSharedBytes];
    const Thread thread{blockIdx.x, threadIdx.x, shared};
    body.run(thread);
    __syncthreads();
    body.finish(thread);
  }
}

/// Queues kernels on the current stream of the tensors' device.
class GpuLauncher {
 public:
  std::int64_t max_elements = kMaxElementsPerLaunch;

  GpuLauncher(std::string_view op, Tensors tensors)
      : op_(op), index_(tensors[0].device().index), scope_(index_) {
    for (const DenseTensor& tensor : tensors) note_use(index_, tensor.raw_data());
  }

  template <class Body>
  void operator()(Body body) const {
    static_assert(sizeof(Body) <= 4096, "the limit on kernel arguments");
    void* arguments[] = {&body};
    check(op_, cudaLaunchKernel(run_threads<Body>, dim3(static_cast<unsigned>(body.blocks)),
                                dim3(kThreads), arguments, 0, current_stream(index_)));
  }

 private:
  std::string_view op_;
  int index_;
  DeviceScope scope_;
};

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
  return builtin_kernels(DeviceType::cuda, {cuda::copy_on_gpu, cuda::cast_on_gpu, cuda::fill_on_gpu,
                                            cuda::combine_on_gpu, cuda::checksum_on_gpu});
}

}  // namespace stridemesh::detail
