#include <algorithm>
#include <array>

#include <stridemesh/io/format/checksum.h>
#include <stridemesh/kernels/cpu/simd.h>

namespace stridemesh::detail {
namespace {

// A word's weight is that of its column times that of its row, so the inner loop needs only a small
// table and 32-bit products.
constexpr std::int64_t kColumns = 1024;
alignas(64) constexpr auto kColumnWeights = [] {
  std::array<std::uint32_t, kColumns> weights{};
  for (std::size_t k = 0; k < weights.size(); ++k) {
    weights[k] = static_cast<std::uint32_t>(odd_weight(k));
  }
  return weights;
}();

}  // namespace

std::uint64_t checksum_of(std::int64_t position, std::span<const std::byte> bytes) {
  const auto weighted_sum = cpu::simd().weighted_sum;
  std::uint64_t sum = 0;
  while (!bytes.empty()) {
    const std::int64_t column = position / 4 % kColumns;
    const std::int64_t words =
        position % 4 == 0 ? std::min(std::ssize(bytes) / 4, kColumns - column) : 0;
    const std::uint64_t term =
        words > 0 ? weighted_sum(bytes.data(), &kColumnWeights[column], words)
                  : (static_cast<std::uint64_t>(bytes.front()) << (8 * (position % 4))) *
                        kColumnWeights[column];
    sum += term * odd_weight(kColumns + position / 4 / kColumns);
    const std::int64_t taken = std::max<std::int64_t>(4 * words, 1);
    position += taken;
    bytes = bytes.subspan(taken);
  }
  return sum;
}

}  // namespace stridemesh::detail
