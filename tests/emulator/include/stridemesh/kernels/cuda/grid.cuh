#pragma once

// Takes the place of the library's file of this name, so that the host's compiler can build the
// .cu files, and their launches go to the emulated streams.

#include <functional>

#include <cuda_runtime_api.h>

#include "emulator/simulator.h"

namespace stridemesh::test::emulator {
void launch_on_device(cudaStream_t stream, std::function<void(Simulator&)> kernel);
}  // namespace stridemesh::test::emulator

namespace stridemesh::detail::cuda {

template <class Body>
cudaError_t launch_grid(const Body& body, cudaStream_t stream) {
  test::emulator::launch_on_device(stream, [body](test::Simulator& grid) { grid(body); });
  return cudaSuccess;
}

}  // namespace stridemesh::detail::cuda
