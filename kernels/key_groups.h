#pragma once

// Finds the repeats among keys on the host, in time and memory that follow their number.

#include <cstdint>
#include <span>
#include <vector>

namespace stridemesh::detail {

/// The positions of the keys, by key and then by position. Negative keys are left out.
std::vector<std::int64_t> sort_keys(std::span<const std::int64_t> keys);

struct KeyGroups {
  explicit KeyGroups(std::span<const std::int64_t> keys);

  std::vector<std::int64_t> distinct;  ///< In increasing order.
  std::vector<std::int64_t> last;      ///< For each of those, its last position.
  std::vector<std::int64_t> slots;     ///< For each position, its place in `distinct`, or -1.
};

}  // namespace stridemesh::detail
