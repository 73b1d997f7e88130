#include <cstdlib>
#include <string>

#include <nvtx3/nvToolsExt.h>

#include <stridemesh/dense/profiler.h>

namespace stridemesh::detail {

// NVTX finds its tool through the same variable.
bool profiler_is_attached() { return std::getenv("NVTX_INJECTION64_PATH") != nullptr; }

void push_profiler_range(std::string_view name) { nvtxRangePushA(std::string(name).c_str()); }
void pop_profiler_range() noexcept { nvtxRangePop(); }

}  // namespace stridemesh::detail
