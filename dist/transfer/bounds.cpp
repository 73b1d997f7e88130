#include <algorithm>
#include <numeric>
#include <utility>

#include <stridemesh/dist/transfer/bounds.h>

namespace stridemesh::detail {
namespace {

constexpr std::size_t kBoxesInALeaf = 8;

bool meets(const Bounds& a, const Bounds& b) {
  return std::ranges::equal(a, b, [](const Range& x, const Range& y) {
    return std::max(x.begin, y.begin) < std::min(x.end, y.end);
  });
}

}  // namespace

Bounds bounds_of_shape(const Dims& shape) {
  Bounds bounds;
  for (const std::int64_t size : shape) bounds.push_back({0, size});
  return bounds;
}

bool is_empty(const Bounds& box) { return std::ranges::any_of(box, &Range::empty); }

Bounds intersection(const Bounds& a, const Bounds& b) {
  Bounds common = a;
  for (std::size_t d = 0; d < a.size(); ++d) {
    common[d] = {std::max(a[d].begin, b[d].begin), std::min(a[d].end, b[d].end)};
  }
  return common;
}

std::vector<Bounds> without(const std::vector<Bounds>& boxes, const Bounds& hole) {
  std::vector<Bounds> left;
  for (Bounds box : boxes) {
    if (!meets(box, hole)) {
      left.push_back(box);
      continue;
    }
    for (std::size_t d = 0; d < box.size(); ++d) {
      const Range all = box[d];
      for (const Range side : {Range{all.begin, hole[d].begin}, Range{hole[d].end, all.end}}) {
        box[d] = side;
        if (!side.empty()) left.push_back(box);
      }
      box[d] = {std::max(all.begin, hole[d].begin), std::min(all.end, hole[d].end)};
    }
  }
  return left;
}

BoundsIndex::BoundsIndex(std::vector<const Bounds*> boxes)
    : boxes_(std::move(boxes)), order_(boxes_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  build(0, order_);
}

// It halves the boxes along the dim in which the most of them would fit side by side.
void BoundsIndex::build(std::size_t node, std::span<std::size_t> numbers) {
  if (numbers.size() <= kBoxesInALeaf) return;
  const Bounds& sample = *boxes_[numbers.front()];
  Bounds hull = sample;
  for (const std::size_t number : numbers) {
    for (std::size_t d = 0; d < hull.size(); ++d) {
      const Range& range = (*boxes_[number])[d];
      hull[d] = {std::min(hull[d].begin, range.begin), std::max(hull[d].end, range.end)};
    }
  }
  const auto spread = [&](std::size_t d) { return hull[d].size() / sample[d].size(); };
  std::size_t dim = 0;
  for (std::size_t d = 1; d < hull.size(); ++d) dim = spread(d) > spread(dim) ? d : dim;
  const std::size_t half = numbers.size() / 2;
  if (!hull.empty()) {
    std::ranges::nth_element(numbers, numbers.begin() + static_cast<std::ptrdiff_t>(half), {},
                             [&](std::size_t number) { return (*boxes_[number])[dim].begin; });
  }
  hulls_.resize(std::max(hulls_.size(), node + 1));
  hulls_[node] = std::move(hull);
  build(2 * node + 1, numbers.first(half));
  build(2 * node + 2, numbers.subspan(half));
}

std::vector<std::size_t> BoundsIndex::meeting(const Bounds& box) const {
  std::vector<std::size_t> found;
  find(0, order_, box, found);
  std::ranges::sort(found);
  return found;
}

void BoundsIndex::find(std::size_t node, std::span<const std::size_t> numbers, const Bounds& box,
                       std::vector<std::size_t>& found) const {
  if (numbers.size() <= kBoxesInALeaf) {
    std::ranges::copy_if(numbers, std::back_inserter(found),
                         [&](std::size_t number) { return meets(*boxes_[number], box); });
  } else if (meets(hulls_[node], box)) {
    find(2 * node + 1, numbers.first(numbers.size() / 2), box, found);
    find(2 * node + 2, numbers.subspan(numbers.size() / 2), box, found);
  }
}

}  // namespace stridemesh::detail
