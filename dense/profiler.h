#pragma once

// NVTX ranges. A build without CUDA has a stub.

#include <string_view>

namespace stridemesh::detail {

/// Whether a tool such as Nsight Systems started this process.
bool profiler_is_attached();

void push_profiler_range(std::string_view name);
void pop_profiler_range() noexcept;

}  // namespace stridemesh::detail
