#include "memcpy.h"

#include <cuda_runtime_api.h>

#include <stridemesh/dense/error.h>

namespace stridemesh::bench {

void cuda_memcpy(void* target, const void* source, std::size_t bytes) {
  const cudaError_t status = cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice);
  if (status != cudaSuccess) detail::fail<DeviceError>("cudaMemcpy", cudaGetErrorString(status));
}

}  // namespace stridemesh::bench
