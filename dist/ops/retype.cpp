// The views that read the same bytes as another dtype.

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/ops/view_editor.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/autograd/graph.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::Distribution;
using detail::Geometry;
using detail::ViewEditor;

/// A sum can be taken of real and imaginary parts apart. No other reduction can.
bool reduces_by_parts(const Distribution& layout) {
  return !layout.is_pending() || layout.reduce == ReduceOp::sum;
}

/// Takes the last dim, whose elements become one, out of the layout and the known strides.
bool try_join_last_dim(ViewEditor& view) {
  const int last = view.layout.shape.ndim() - 1;
  if (!try_unsplit(view.layout, last) || !view.strides.try_join_elements(view.layout.shape)) {
    return false;
  }
  select_index(view.layout, last, 0);
  return true;
}

bool try_regroup(ViewEditor& view, const Dims& shape) {
  const Dims before = view.layout.shape;
  return try_reshape_in_place(view.layout, shape) && view.strides.try_view(before, view.layout);
}

/// A reduction on one rank alone is no reduction, and the new dtype may not have it.
void settle(ViewEditor& view, DType dtype) {
  view.dtype = dtype;
  if (!view.layout.is_pending()) view.layout.reduce = ReduceOp::sum;
}

/// view(), or nothing where the mesh has none. It throws where one rank has none either.
std::optional<DistTensor> try_retype(const DistTensor& x, DType dtype) {
  std::optional<DistTensor> alias = x;
  ViewEditor view(*alias);
  retype(view.model, x.dtype(), dtype);
  const std::int64_t from = element_size(x.dtype());
  const std::int64_t to = element_size(dtype);
  if (from != to) detail::check_ndim("view", x.shape().size() + 1);
  if (view.layout.is_pending()) return std::nullopt;
  if (from > to) {
    insert_dim(view.layout, x.ndim(), from / to);
    view.strides.split_elements(from / to);
    if (!try_regroup(view, view.model.shape)) return std::nullopt;
  } else if (from < to) {
    Dims grouped = view.model.shape;
    grouped.push_back(to / from);
    if (!try_regroup(view, grouped) || !try_join_last_dim(view)) return std::nullopt;
  }
  if (view.stays_present() && view.shard.numel() == 0) {
    view.shard = Geometry::dense(view.local_shape());
  } else if (view.stays_present()) {
    retype(view.shard, x.dtype(), dtype);
  }
  settle(view, dtype);
  settle_shard(DistAccess::parts(*alias));
  return alias;
}

/// A new tensor with the bytes of x. A wider element goes to the owner of its first byte.
DistTensor retyped_copy(const DistTensor& x, DType dtype, const Dims& shape) {
  constexpr std::string_view kOp = "view";
  Distribution layout = DistAccess::layout(x).reduced();
  const std::int64_t factor = element_size(dtype) / element_size(x.dtype());
  if (factor <= 1) {
    const DistTensor copy = detail::allocate(kOp, layout, x.dtype(), x.device());
    detail::move_into_new(kOp, copy, x);
    return try_retype(copy, dtype).value();
  }
  layout = without_stripes(layout, x.ndim() - 1);
  slice_dim(layout, x.ndim() - 1, {0, shape.back(), factor});
  DistTensor copy = detail::allocate(kOp, layout, dtype, x.device());
  detail::move_into_new(kOp, try_retype(copy, x.dtype()).value(), x);
  return copy;
}

/// A new tensor, in which each number lies with its real part.
DistTensor complex_copy(const DistTensor& x, DType dtype) {
  constexpr std::string_view kOp = "as_complex";
  Distribution layout = DistAccess::layout(x).reduced();
  select_index(layout, x.ndim() - 1, 0);
  DistTensor copy = detail::allocate(kOp, layout, dtype, x.device());
  detail::move_into_new(kOp, as_real(copy), x);
  return detail::with_gradient(
      kOp, std::move(copy), x,
      [](const AnyTensor&, const AnyTensor& dout) { return as_real(dout); });
}

}  // namespace

DistTensor as_real(const DistTensor& x) {
  if (const Distribution& layout = DistAccess::layout(x);
      is_complex(x.dtype()) && !reduces_by_parts(layout)) {
    return as_real(detail::snapshot_in("as_real", x, layout.reduced()));
  }
  return detail::edited(x, [&](ViewEditor& view) {
    const DType dtype = split_complex(view.model, x.dtype());
    insert_dim(view.layout, x.ndim(), 2);
    view.strides.split_elements(2);
    if (view.has_shard) split_complex(view.shard, x.dtype());
    settle(view, dtype);
  });
}

DistTensor as_complex(const DistTensor& x) {
  DistTensor alias = x;
  ViewEditor view(alias);
  const DType dtype = join_complex(view.model, x.dtype());
  if (!reduces_by_parts(view.layout) || !try_join_last_dim(view)) {
    return detail::as_snapshot(complex_copy(x, dtype), x, view.model);
  }
  if (view.stays_present()) join_complex(view.shard, x.dtype());
  settle(view, dtype);
  settle_shard(DistAccess::parts(alias));
  return alias;
}

DistTensor view(const DistTensor& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  if (x.requires_grad()) return view(x.detach(), dtype);
  if (std::optional<DistTensor> alias = try_retype(x, dtype)) return std::move(*alias);
  Geometry model = DistAccess::parts(x).model;
  retype(model, x.dtype(), dtype);
  return detail::as_snapshot(retyped_copy(x, dtype, model.shape), x, model);
}

}  // namespace stridemesh
