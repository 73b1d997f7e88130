#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/layout/layout_views.h>

namespace stridemesh::detail {
namespace {

void pin(Split& split, std::int64_t index) {
  split.slice({index, 1});
  split.dim = Split::kPinned;
}

void erase_dim(Distribution& layout, int dim) {
  layout.shape.erase_at(dim);
  for (Split& split : layout.splits) split.dim -= split.dim > dim ? 1 : 0;
}

}  // namespace

void check_not_periodic(std::string_view op, const Distribution& layout, int dim,
                        std::string_view what) {
  for (const Split& split : layout.splits) {
    if (split.dim == dim && split.period > 0) {
      fail<ValueError>(op, what, " needs ranks to hold one interval of dim ", dim,
                       ", but the layout is ", layout, "; call reshard() or rebalance() first");
    }
  }
}

void slice_dim(std::string_view op, Distribution& layout, int dim, const Progression& indices) {
  const auto follow = [&](const Progression& kept) {
    layout.shape[dim] = kept.length;
    for (Split& split : layout.splits) {
      if (split.dim == dim) split.slice(kept);
    }
  };
  const std::int64_t stride = std::abs(indices.step);
  if (stride == 1) return follow(indices);
  // Narrowing first drops a period that the slice does not reach.
  follow({indices.start, (indices.length - 1) * stride + 1, indices.step / stride});
  check_not_periodic(op, layout, dim, "a step other than 1 or -1");
  follow({0, indices.length, stride});
}

void select_index(Distribution& layout, int dim, std::int64_t index) {
  for (Split& split : layout.splits) {
    if (split.dim == dim) pin(split, index);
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
    if (split.dim == Split::kPinned) continue;
    split.dim = static_cast<int>(std::find(order.begin(), order.end(), split.dim) - order.begin());
  }
}

void join_dims(Distribution& layout, int dim1, int dim2) {
  check_not_periodic("diagonal", layout, dim1, "a diagonal");
  check_not_periodic("diagonal", layout, dim2, "a diagonal");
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
    if (split.dim == dim) pin(split, 0);
  }
  return true;
}

}  // namespace stridemesh::detail
