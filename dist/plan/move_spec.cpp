#include <algorithm>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/plan/common_runs.h>
#include <stridemesh/dist/plan/move_spec.h>

namespace stridemesh::detail {

IndexSet Holdings::indices(int position, int dim) const {
  IndexSet set = layout.held(position, dim);
  if (!windows || windows->dim != dim || set.empty()) return set;
  const Range own = set.bounds();
  return IndexSet({own.begin * windows->step, (own.end - 1) * windows->step + windows->size});
}

Region Holdings::region(int position) const {
  Region result;
  for (int d = 0; d < layout.shape.ndim(); ++d) result.push_back(indices(position, d));
  return result;
}

std::vector<Holdings::Overlap> Holdings::overlaps(int dim, const IndexSet& set) const {
  Range reach = set.bounds();
  if (windows && windows->dim == dim) {
    // Rounded outwards: a rank also has the gaps between its own windows.
    reach = {std::max<std::int64_t>(floor_div(reach.begin - windows->size, windows->step), 0),
             std::min(ceil_div(reach.end, windows->step) + 1, layout.shape[dim])};
  }
  std::vector<int> offsets{0};
  for (const Split& split : layout.splits) {
    if (split.dim != dim) continue;
    std::vector<int> longer;
    for (const int part : split.owners(reach)) {
      for (const int offset : offsets) {
        longer.push_back(offset + split.axes.offset_of(layout.mesh, part));
      }
    }
    offsets = std::move(longer);
  }
  std::vector<Overlap> result;
  for (const int offset : offsets) {
    const std::int64_t count = count_common(indices(offset, dim), set);
    if (count > 0) result.push_back({offset, count});
  }
  return result;
}

int Holdings::held_by_one_offset() const {
  int offset = 0;
  for (const Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne) offset += split.axes.offset_of(layout.mesh, split.owner(0));
  }
  return offset;
}

std::int64_t Holdings::largest_block() const {
  Dims extents = layout.shape;
  for (const Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne) continue;
    extents[split.dim] = std::min(extents[split.dim], split.most_owned(layout.shape[split.dim]));
  }
  if (windows && extents[windows->dim] > 0) {
    extents[windows->dim] = (extents[windows->dim] - 1) * windows->step + windows->size;
  }
  return extents.product();
}

}  // namespace stridemesh::detail
