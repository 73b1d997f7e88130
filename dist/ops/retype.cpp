// The views that read the same bytes as another dtype.

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/ops/view_editor.h>
#include <stridemesh/dist/ops/views.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::fail;
using detail::ViewEditor;

/// A sum can be taken part by part. No other reduction survives a change of dtype.
void check_commutes(std::string_view op, const DistTensor& x, bool sum_commutes) {
  const detail::Distribution& layout = DistAccess::layout(x);
  if (layout.is_pending() && !(sum_commutes && layout.reduce == ReduceOp::sum)) {
    fail<ValueError>(op, "it cannot be applied to the addends of ", layout,
                     "; call reshard() first");
  }
}

[[noreturn]] void refuse_cut(std::string_view op, const DistTensor& x) {
  fail<ValueError>(op, "a new element would lie on several ranks of ", x.dist_attr(),
                   "; call reshard() first");
}

[[noreturn]] void refuse_strides(std::string_view op, const DistTensor& x) {
  fail<ValueError>(op, "the strides or offset of a shard of ", x.dist_attr(),
                   " may not allow it; call clone() first");
}

/// Takes the last dim, whose elements become one, out of the layout and the known strides.
void join_last_dim(std::string_view op, const DistTensor& x, ViewEditor& view) {
  const int last = view.layout.shape.ndim() - 1;
  if (!try_unsplit(view.layout, last)) refuse_cut(op, x);
  if (!view.strides.try_join_elements(view.layout.shape)) refuse_strides(op, x);
  select_index(view.layout, last, 0);
}

void regroup(const DistTensor& x, ViewEditor& view, const Dims& shape) {
  const Dims before = view.layout.shape;
  if (!try_reshape_in_place(view.layout, shape)) refuse_cut("view", x);
  if (!view.strides.try_view(before, view.layout)) refuse_strides("view", x);
}

/// A reduction on one rank alone is no reduction, and the new dtype may not have it.
void settle(ViewEditor& view, DType dtype) {
  view.dtype = dtype;
  if (!view.layout.is_pending()) view.layout.reduce = ReduceOp::sum;
}

}  // namespace

DistTensor as_real(const DistTensor& x) {
  return detail::edited(x, [&](ViewEditor& view) {
    const DType dtype = split_complex(view.model, x.dtype());
    check_commutes("as_real", x, true);
    insert_dim(view.layout, x.ndim(), 2);
    view.strides.split_elements(2);
    if (view.has_shard) split_complex(view.shard, x.dtype());
    settle(view, dtype);
  });
}

DistTensor as_complex(const DistTensor& x) {
  return detail::edited(x, [&](ViewEditor& view) {
    const DType dtype = join_complex(view.model, x.dtype());
    check_commutes("as_complex", x, true);
    join_last_dim("as_complex", x, view);
    if (view.stays_present()) join_complex(view.shard, x.dtype());
    settle(view, dtype);
  });
}

DistTensor view(const DistTensor& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  return detail::edited(x, [&](ViewEditor& view) {
    retype(view.model, x.dtype(), dtype);
    check_commutes("view", x, false);
    const std::int64_t from = element_size(x.dtype());
    const std::int64_t to = element_size(dtype);
    if (from != to) detail::check_ndim("view", x.shape().size() + 1);
    if (from > to) {
      insert_dim(view.layout, x.ndim(), from / to);
      view.strides.split_elements(from / to);
      regroup(x, view, view.model.shape);
    } else if (from < to) {
      Dims grouped = view.model.shape;
      grouped.push_back(to / from);
      regroup(x, view, grouped);
      join_last_dim("view", x, view);
    }
    if (view.stays_present() && view.shard.numel() == 0) {
      view.shard = detail::Geometry::dense(view.local_shape());
    } else if (view.stays_present()) {
      retype(view.shard, x.dtype(), dtype);
    }
    settle(view, dtype);
  });
}

}  // namespace stridemesh
