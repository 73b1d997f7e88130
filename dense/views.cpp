#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dense/views.h>

namespace stridemesh {
namespace {

using detail::DenseAccess;
using detail::Geometry;
using detail::wrap_dim;

/// Passes the LoD on, unless dim 0 has changed its length.
void follow_rows(DenseTensor& result, const DenseTensor& x) {
  if (x.lod() != nullptr && result.ndim() > 0 && result.shape()[0] == x.shape()[0]) {
    DenseAccess::share_lod(result, x);
  }
}

template <class Edit>
DenseTensor edited(const DenseTensor& x, bool keeps_rows, Edit edit) {
  DenseTensor result = x;
  edit(DenseAccess::geometry(result));
  if (keeps_rows) follow_rows(result, x);
  return result;
}

/// For views that can leave the storage or its alignment: the constructor checks both.
DenseTensor checked_view(const DenseTensor& x, DType dtype, const Geometry& geometry) {
  DenseTensor result(x.storage(), dtype, geometry.shape, geometry.strides, geometry.offset,
                     geometry.layout);
  follow_rows(result, x);
  return x.is_read_only() ? result.as_read_only() : result;
}

}  // namespace

DenseTensor DenseTensor::operator[](IndexList entries) const {
  DenseTensor result = *this;
  detail::for_each_index_step(
      shape(), entries, [&](int dim, std::int64_t index) { result = select(result, dim, index); },
      [&](int dim, const Slice& range) { result = slice(result, dim, range); },
      [&](int dim) { result = unsqueeze(result, dim); });
  return result;
}

DenseTensor slice(const DenseTensor& x, std::int64_t dim, const Slice& range) {
  const int d = wrap_dim("slice", dim, x.ndim());
  return edited(x, d != 0 || range.step > 0,
                [&](Geometry& g) { slice_dim(g, d, detail::resolve("slice", range, g.shape[d])); });
}

DenseTensor select(const DenseTensor& x, std::int64_t dim, std::int64_t index) {
  const int d = wrap_dim("select", dim, x.ndim());
  const std::int64_t i = detail::wrap_index("select", index, d, x.shape()[d]);
  return edited(x, d != 0, [&](Geometry& g) { select_index(g, d, i); });
}

DenseTensor permute(const DenseTensor& x, const Dims& dims) {
  const Dims order = detail::wrap_permutation(dims, x.ndim());
  return edited(x, !order.empty() && order[0] == 0, [&](Geometry& g) { permute_dims(g, order); });
}

DenseTensor unsqueeze(const DenseTensor& x, std::int64_t dim) {
  const int d = wrap_dim("unsqueeze", dim, x.ndim() + 1);
  return edited(x, d != 0, [&](Geometry& g) { insert_dim(g, d); });
}

DenseTensor diagonal(const DenseTensor& x, std::int64_t offset, std::int64_t dim1,
                     std::int64_t dim2) {
  const detail::Diagonal line = detail::resolve_diagonal(x.shape(), offset, dim1, dim2);
  return edited(x, line.dim1 != 0 && line.dim2 != 0, [&](Geometry& g) { take_diagonal(g, line); });
}

DenseTensor unfold(const DenseTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step) {
  const int d = wrap_dim("unfold", dim, x.ndim());
  return edited(x, d != 0, [&](Geometry& g) {
    unfold_dim(g, d, size, step);
    detail::check_shape("unfold", g.shape, element_size(x.dtype()));
  });
}

DenseTensor expand(const DenseTensor& x, const Dims& shape) {
  return edited(x, shape.ndim() == x.ndim(), [&](Geometry& g) {
    expand_to("expand", g, shape);
    detail::check_shape("expand", g.shape, element_size(x.dtype()));
  });
}

DenseTensor view(const DenseTensor& x, const Dims& shape) {
  return edited(
      x, true, [&](Geometry& g) { view_in_place(g, detail::infer_shape("view", g.shape, shape)); });
}

DenseTensor view(const DenseTensor& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  Geometry geometry = DenseAccess::geometry(x);
  retype(geometry, x.dtype(), dtype);
  const DenseTensor result = checked_view(x, dtype, geometry);
  return x.requires_grad() ? result.detach() : result;
}

DenseTensor as_real(const DenseTensor& x) {
  DenseTensor result = x;
  DenseAccess::dtype(result) = split_complex(DenseAccess::geometry(result), x.dtype());
  follow_rows(result, x);
  return result;
}

DenseTensor as_complex(const DenseTensor& x) {
  DenseTensor result = x;
  DenseAccess::dtype(result) = join_complex(DenseAccess::geometry(result), x.dtype());
  follow_rows(result, x);
  return result;
}

DenseTensor as_strided(const DenseTensor& x, const Dims& shape, const Dims& strides,
                       std::optional<std::int64_t> offset) {
  const Geometry geometry{shape, strides, offset.value_or(x.offset())};
  const std::int64_t capacity =
      x.has_storage() ? x.storage().nbytes() / element_size(x.dtype()) : INT64_MAX;
  detail::check_within("as_strided", geometry, x.dtype(), capacity);
  return edited(x, false, [&](Geometry& g) { g = geometry; });
}

}  // namespace stridemesh
