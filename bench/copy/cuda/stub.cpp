#include <stridemesh/dense/error.h>

#include "memcpy.h"

namespace stridemesh::bench {

void cuda_memcpy(void* /*target*/, const void* /*source*/, std::size_t /*bytes*/) {
  detail::fail<DeviceError>("cudaMemcpy", "this build has no CUDA");
}

}  // namespace stridemesh::bench
