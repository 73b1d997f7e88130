#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include <stridemesh/kernels/key_groups.h>

namespace stridemesh::detail {

// A radix sort from the lowest byte up, which is stable and skips the bytes that no key uses.
std::vector<KeyAt> sort_keys(std::span<const std::int64_t> keys) {
  std::vector<KeyAt> sorted;
  sorted.reserve(keys.size());
  std::uint64_t used = 0;
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
    if (keys[i] < 0) continue;
    sorted.push_back({keys[i], i});
    used |= static_cast<std::uint64_t>(keys[i]);
  }
  std::vector<KeyAt> spare(sorted.size());
  for (int shift = 0; shift < static_cast<int>(std::bit_width(used)); shift += 8) {
    std::array<std::size_t, 256> starts{};
    for (const KeyAt& entry : sorted) ++starts[entry.key >> shift & 0xFF];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const KeyAt& entry : sorted) spare[starts[entry.key >> shift & 0xFF]++] = entry;
    sorted.swap(spare);
  }
  return sorted;
}

KeyGroups::KeyGroups(std::span<const std::int64_t> keys) : slots(keys.size(), -1) {
  for (const KeyAt& entry : sort_keys(keys)) {
    if (distinct.empty() || distinct.back() != entry.key) {
      distinct.push_back(entry.key);
      last.emplace_back();
    }
    last.back() = entry.position;
    slots[entry.position] = std::ssize(distinct) - 1;
  }
}

}  // namespace stridemesh::detail
