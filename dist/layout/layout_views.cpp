#include <algorithm>

#include <stridemesh/dist/layout/layout_views.h>

namespace stridemesh::detail {
namespace {

void hold_on_one(Split& split, std::int64_t index) {
  split.slice({index, 1});
  split.dim = Split::kHeldByOne;
}

void erase_dim(Distribution& layout, int dim) {
  layout.shape.erase_at(dim);
  for (Split& split : layout.splits) split.dim -= split.dim > dim ? 1 : 0;
}

}  // namespace

bool is_striped(const Distribution& layout, int dim) {
  return std::any_of(layout.splits.begin(), layout.splits.end(),
                     [&](const Split& split) { return split.dim == dim && split.period > 0; });
}

Distribution without_stripes(Distribution layout, int dim) {
  if (!is_striped(layout, dim)) return layout;
  const auto is_on_dim = [&](const Split& split) { return split.dim == dim; };
  const Distribution even = layout.balanced();
  layout.splits.erase(std::remove_if(layout.splits.begin(), layout.splits.end(), is_on_dim),
                      layout.splits.end());
  layout.splits.push_back(*std::find_if(even.splits.begin(), even.splits.end(), is_on_dim));
  return layout;
}

void slice_dim(Distribution& layout, int dim, const Progression& indices) {
  layout.shape[dim] = indices.length;
  for (Split& split : layout.splits) {
    if (split.dim == dim) split.slice(indices);
  }
}

void select_index(Distribution& layout, int dim, std::int64_t index) {
  for (Split& split : layout.splits) {
    if (split.dim == dim) hold_on_one(split, index);
  }
  erase_dim(layout, dim);
}

void insert_dim(Distribution& layout, int dim, std::int64_t size) {
  layout.shape.insert_at(dim, size);
  for (Split& split : layout.splits) split.dim += split.dim >= dim ? 1 : 0;
}

void permute_dims(Distribution& layout, const Dims& order) {
  const Dims before = layout.shape;
  for (int d = 0; d < order.ndim(); ++d) layout.shape[d] = before[order[d]];
  for (Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne) continue;
    split.dim = static_cast<int>(std::find(order.begin(), order.end(), split.dim) - order.begin());
  }
}

void join_dims(Distribution& layout, int dim1, int dim2) {
  const std::int64_t length = layout.shape[dim1];
  for (Split& split : layout.splits) {
    if (split.dim == dim1 || split.dim == dim2) split.dim = layout.shape.ndim();
  }
  erase_dim(layout, std::max(dim1, dim2));
  erase_dim(layout, std::min(dim1, dim2));
  layout.shape.push_back(length);
}

bool try_unsplit(Distribution& layout, int dim) {
  for (const Split& split : layout.splits) {
    if (split.dim == dim && !split.has_one_owner(layout.shape[dim])) return false;
  }
  for (Split& split : layout.splits) {
    if (split.dim == dim) hold_on_one(split, 0);
  }
  return true;
}

}  // namespace stridemesh::detail
