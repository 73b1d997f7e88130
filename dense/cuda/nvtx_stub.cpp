// Stands in for NVTX in a build without it.

#include <stridemesh/dense/profiler.h>

namespace stridemesh::detail {

bool profiler_is_attached() { return false; }
void push_profiler_range(std::string_view /*name*/) {}
void pop_profiler_range() noexcept {}

}  // namespace stridemesh::detail
