#include <algorithm>

#include <stridemesh/io/dense/file_runs.h>

namespace stridemesh::detail {

TensorPart whole_of(const Dims& shape) {
  TensorPart part;
  for (const std::int64_t size : shape) part.emplace_back(Range{0, size});
  return part;
}

Dims shape_of(const TensorPart& part) {
  Dims shape;
  for (const IndexSet& indices : part) shape.push_back(indices.size());
  return shape;
}

FileRuns::FileRuns(const StoredBox& box, std::int64_t element_bytes, const TensorPart& part)
    : offset_(box.offset) {
  std::int64_t stride = element_bytes;
  std::int64_t own_bytes = element_bytes;
  for (int k = box.order.ndim() - 1; k >= 0; --k) {
    const std::int64_t dim = box.order[k];
    if (part[dim].size() < box.shape[dim] || !levels_.empty()) {
      const Range first = part[dim].next_run();
      levels_.insert(levels_.begin(), {&part[dim], stride, first, first});
      offset_ -= box.origin[dim] * stride;
    }
    stride *= box.shape[dim];
    own_bytes *= part[dim].size();
  }
  current_ = {box.offset, stride};
  if (!levels_.empty()) locate();
  is_one_run_ = current_.length == own_bytes;
}

FileRuns::Rows FileRuns::take_rows(std::int64_t most) {
  Rows rows{take(most), 1, 0};
  if (levels_.size() < 2) return rows;
  const Level& inner = levels_.back();
  if (!inner.indices->is_interval() || rows.first.length != inner.first.size() * inner.stride) {
    return rows;
  }
  Level& outer = levels_[levels_.size() - 2];
  rows.count = std::min(outer.rest.size(), most / rows.first.length);
  rows.stride = outer.stride;
  outer.rest.begin += rows.count - 1;
  return rows;
}

void FileRuns::advance() {
  // An odometer whose last wheel moves by whole runs, and the others by single indices.
  std::int64_t step = levels_.back().rest.size();
  for (auto level = levels_.rbegin(); level != levels_.rend(); ++level, step = 1) {
    Range& rest = level->rest;
    rest.begin += step;
    if (rest.empty() && !level->indices->is_interval()) rest = level->indices->next_run(rest.begin);
    if (!rest.empty()) break;
    rest = level->first;
  }
  locate();
}

void FileRuns::locate() {
  current_ = {offset_, levels_.back().rest.size() * levels_.back().stride};
  for (const Level& level : levels_) current_.begin += level.rest.begin * level.stride;
}

}  // namespace stridemesh::detail
