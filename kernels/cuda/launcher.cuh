#pragma once

#include <span>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/kernels/cuda/indexing.h>

namespace stridemesh::detail::cuda {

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

  GpuLauncher(std::string_view op, std::span<const DenseTensor> tensors)
      : op_(op), index_(tensors[0].device().index), scope_(index_) {
    for (const DenseTensor& tensor : tensors) note_use(index_, tensor.raw_data());
  }

  template <class Body>
  void operator()(Body body) const {
    static_assert(sizeof(Body) <= 4096, "the limit on kernel arguments");
    if (body.blocks > INT32_MAX) {
      fail<DeviceError>(op_, "the work needs ", body.blocks, " blocks, more than one grid holds");
    }
    void* arguments[] = {&body};
    check(op_, cudaLaunchKernel(run_threads<Body>, dim3(static_cast<unsigned>(body.blocks)),
                                dim3(kThreads), arguments, 0, current_stream(index_)));
  }

  /// It may be dropped as soon as its last use is queued.
  Storage scratch(std::int64_t bytes) const {
    return Storage::allocate(bytes, Device::cuda(index_));
  }

 private:
  std::string_view op_;
  int index_;
  DeviceScope scope_;
};

}  // namespace stridemesh::detail::cuda
