#include <algorithm>

#include <stridemesh/transform/footprint.h>

namespace stridemesh::detail {

Footprint::Footprint(std::span<const DenseTensor> tensors) {
  for (const DenseTensor& x : tensors) {
    if (x.raw_data() != nullptr) ranges_.push_back(address_range(x));
  }
  std::sort(ranges_.begin(), ranges_.end(),
            [](const Geometry::Reach& a, const Geometry::Reach& b) { return a.begin < b.begin; });
  for (std::size_t i = 1; i < ranges_.size(); ++i) {
    ranges_[i].end = std::max(ranges_[i].end, ranges_[i - 1].end);
  }
}

bool Footprint::meets(const DenseTensor& x) const {
  if (x.raw_data() == nullptr) return false;
  const Geometry::Reach own = address_range(x);
  const auto after = std::partition_point(
      ranges_.begin(), ranges_.end(), [&](const Geometry::Reach& r) { return r.begin < own.end; });
  return after != ranges_.begin() && std::prev(after)->end > own.begin;
}

}  // namespace stridemesh::detail
