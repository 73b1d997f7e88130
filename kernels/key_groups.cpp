#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include <stridemesh/kernels/key_groups.h>

namespace stridemesh::detail {

// A radix sort from the lowest byte up, which is stable and skips the bytes that no key uses.
std::vector<std::int64_t> sort_keys(std::span<const std::int64_t> keys) {
  std::vector<std::int64_t> sorted;
  sorted.reserve(keys.size());
  std::uint64_t used = 0;
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
    if (keys[i] < 0) continue;
    sorted.push_back(i);
    used |= static_cast<std::uint64_t>(keys[i]);
  }
  std::vector<std::int64_t> spare(sorted.size());
  for (int shift = 0; shift < static_cast<int>(std::bit_width(used)); shift += 8) {
    std::array<std::size_t, 256> starts{};
    for (const std::int64_t key : keys) starts[key >> shift & 0xFF] += key < 0 ? 0 : 1;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const std::int64_t i : sorted) spare[starts[keys[i] >> shift & 0xFF]++] = i;
    sorted.swap(spare);
  }
  return sorted;
}

KeyGroups::KeyGroups(std::span<const std::int64_t> keys) : slots(keys.size(), -1) {
  for (const std::int64_t i : sort_keys(keys)) {
    if (distinct.empty() || distinct.back() != keys[i]) {
      distinct.push_back(keys[i]);
      last.emplace_back();
    }
    last.back() = i;
    slots[i] = std::ssize(distinct) - 1;
  }
}

}  // namespace stridemesh::detail
