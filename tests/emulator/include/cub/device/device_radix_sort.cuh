#pragma once

// The one function of CUB that the library calls.

#include <cstddef>
#include <cstdint>

#include <cuda_runtime_api.h>

namespace cub {

struct DeviceRadixSort {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static cudaError_t SortPairs(void* workspace, std::size_t& workspace_bytes,
                               const std::uint64_t* keys, std::uint64_t* sorted_keys,
                               const std::uint64_t* values, std::uint64_t* sorted_values,
                               std::int64_t count, int first_bit, int end_bit, cudaStream_t stream);
};

}  // namespace cub
