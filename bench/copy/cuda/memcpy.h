#pragma once

#include <cstddef>

namespace stridemesh::bench {

/// Queues the driver's own copy, which shares no code with the library, on the default stream.
void cuda_memcpy(void* target, const void* source, std::size_t bytes);

}  // namespace stridemesh::bench
