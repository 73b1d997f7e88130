#include <algorithm>
#include <numeric>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/layout/shard_bounds.h>

namespace stridemesh::detail {
namespace {

/// Each level has parts of only two sizes that are not 0: the full one and the last.
std::int64_t even_alignment(std::int64_t length, std::span<const std::int64_t> factors) {
  if (factors.empty() || length <= 1) return 0;
  const std::int64_t part = ceil_div(length, factors.front());
  const std::int64_t inside = std::gcd(even_alignment(part, factors.subspan(1)),
                                       even_alignment(length % part, factors.subspan(1)));
  return part < length ? std::gcd(part, inside) : inside;
}

}  // namespace

ShardBounds ShardBounds::even(std::int64_t length, const Dims& factors) {
  Data data;
  data.length = length;
  data.parts = static_cast<int>(factors.product());
  data.factors = factors;
  data.alignment = even_alignment(length, {factors.data(), factors.size()});
  data.largest_part = length;
  for (const std::int64_t factor : factors) data.largest_part = ceil_div(data.largest_part, factor);
  data.hash = boost::hash_range(factors.begin(), factors.end());
  boost::hash_combine(data.hash, length);
  return ShardBounds(std::move(data));
}

ShardBounds ShardBounds::ragged(std::span<const std::int64_t> sizes) {
  Data data;
  data.parts = static_cast<int>(sizes.size());
  data.bounds.resize(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), data.bounds.begin() + 1);
  data.length = data.bounds.back();
  for (const std::int64_t bound : data.bounds) {
    if (bound < data.length) data.alignment = std::gcd(data.alignment, bound);
  }
  data.largest_part = *std::max_element(sizes.begin(), sizes.end());
  data.hash = boost::hash_range(sizes.begin(), sizes.end());
  return ShardBounds(std::move(data));
}

int ShardBounds::part_of(std::int64_t index) const {
  if (length() == 0) return 0;
  index = std::clamp<std::int64_t>(index, 0, length() - 1);
  const std::vector<std::int64_t>& bounds = data_->bounds;
  if (!bounds.empty()) {
    return static_cast<int>(std::upper_bound(bounds.begin(), bounds.end(), index) -
                            bounds.begin()) -
           1;
  }
  if (data_->factors.size() == 1) return static_cast<int>(index / largest_part());
  std::int64_t part = 0;
  std::int64_t size = length();
  for (const std::int64_t factor : data_->factors) {
    const std::int64_t full = ceil_div(size, factor);
    const std::int64_t digit = index / full;
    part = part * factor + digit;
    index -= digit * full;
    size = std::min(full, size - digit * full);
  }
  return static_cast<int>(part);
}

Range ShardBounds::range_of(int part) const {
  if (!data_->bounds.empty()) return {data_->bounds[part], data_->bounds[part + 1]};
  if (data_->factors.size() == 1) {
    return {std::min(length(), part * largest_part()),
            std::min(length(), (part + 1) * largest_part())};
  }
  Range range{0, length()};
  int parts_below = parts();
  for (const std::int64_t factor : data_->factors) {
    parts_below /= static_cast<int>(factor);
    const std::int64_t full = ceil_div(range.size(), factor);
    const std::int64_t begin = std::min(range.end, range.begin + part / parts_below * full);
    range = {begin, std::min(range.end, begin + full)};
    part %= parts_below;
  }
  return range;
}

bool operator==(const ShardBounds& a, const ShardBounds& b) {
  if (a.data_ == b.data_) return true;
  if (a.length() != b.length() || a.parts() != b.parts()) return false;
  if (!a.data_->factors.empty() && a.data_->factors == b.data_->factors) return true;
  for (int part = 0; part < a.parts(); ++part) {
    if (a.range_of(part) != b.range_of(part)) return false;
  }
  return true;
}

}  // namespace stridemesh::detail
