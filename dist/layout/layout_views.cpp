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

void take_diagonal(Distribution& layout, const Diagonal& line) {
  line.replace_dims(layout.shape, line.along1.length);
  for (Split& split : layout.splits) {
    if (split.dim == line.dim1 || split.dim == line.dim2) {
      split.slice(split.dim == line.dim1 ? line.along1 : line.along2);
      split.dim = layout.shape.ndim() - 1;
    } else {
      split.dim -= (split.dim > line.dim1 ? 1 : 0) + (split.dim > line.dim2 ? 1 : 0);
    }
  }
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
