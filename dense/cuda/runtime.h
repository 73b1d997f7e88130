#pragma once

// What the CUDA kernels and NCCL need beyond DeviceBackend. Only they include this.

#include <string_view>

#include <cuda_runtime_api.h>

namespace stridemesh::detail::cuda {

inline constexpr int kMaxDevices = 64;

/// Throws DeviceError unless `status` is success.
void check(std::string_view op, cudaError_t status);

/// Makes a device current, and afterwards the caller's own again.
class DeviceScope {
 public:
  explicit DeviceScope(int index) noexcept;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;
};

cudaStream_t current_stream(int index);

/// Tells the pool that the current stream uses the block around `address`, so that the block is not
/// reused too early, whichever thread drops it. Other memory is ignored.
void note_use(int index, const void* address);

}  // namespace stridemesh::detail::cuda
