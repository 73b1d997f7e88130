#pragma once

// All that needs nvcc to launch a kernel. tests/emulator has a file of the same name in its place.

#include <cuda_runtime.h>

#include <stridemesh/kernels/cuda/thread.h>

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

template <class Body>
cudaError_t launch_grid(Body body, cudaStream_t stream) {
  void* arguments[] = {&body};
  return cudaLaunchKernel(run_threads<Body>, dim3(static_cast<unsigned>(body.blocks)),
                          dim3(kThreads), arguments, 0, stream);
}

}  // namespace stridemesh::detail::cuda
