// The views that pick or reorder indices. Each makes the same edit four times: to the one-rank
// model, the layout, what is known of the shards' strides, and this rank's shard.

#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/ops/view_editor.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_access.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::Progression;
using detail::ViewEditor;
using detail::wrap_dim;

void keep_indices(DistTensor& x, int dim, const Progression& indices) {
  detail::edit_in_place(x, [&](ViewEditor& view) {
    const IndexSet before = view.held(dim);
    const std::int64_t length = view.model.shape[dim];
    const std::int64_t grain = view.layout.grain(dim);
    slice_dim(view.layout, dim, indices);
    slice_dim(view.model, dim, indices);
    view.strides.slice_dim(view.layout, dim, length, grain, indices);
    if (!view.has_shard) return;
    const IndexSet after = view.held(dim);
    const std::int64_t count = after.size();
    const std::int64_t first =
        before.count_below(indices.start + indices.step * after.next_run().begin);
    slice_dim(view.shard, dim, {first, count, count > 1 ? indices.step : 1});
  });
}

/// The part of `line` in a shard that has these rows and columns, by the shard's own indices.
detail::Diagonal within_shard(const detail::Diagonal& line, detail::Range rows,
                              detail::Range columns) {
  const std::int64_t row = line.along1.start;
  const std::int64_t column = line.along2.start;
  const std::int64_t first = std::max({rows.begin - row, columns.begin - column, std::int64_t{0}});
  const std::int64_t end = std::min({rows.end - row, columns.end - column, line.along1.length});
  const std::int64_t count = std::max<std::int64_t>(end - first, 0);
  return {line.dim1,
          line.dim2,
          {row + first - rows.begin, count},
          {column + first - columns.begin, count}};
}

/// Turns x into a snapshot if one of `dims` is striped.
void remove_stripes(std::string_view op, DistTensor& x, std::initializer_list<int> dims) {
  detail::Distribution layout = DistAccess::layout(x);
  for (const int dim : dims) layout = without_stripes(layout, dim);
  if (layout != DistAccess::layout(x)) x = detail::snapshot_in(op, x, layout);
}

void apply_slice(DistTensor& x, int dim, const Slice& range) {
  const Progression indices = detail::resolve("slice", range, x.shape()[dim]);
  const std::int64_t stride = std::abs(indices.step);
  if (stride == 1 || !is_striped(DistAccess::layout(x), dim)) return keep_indices(x, dim, indices);
  // Narrowing first drops a period that the slice does not reach.
  keep_indices(x, dim, {indices.start, (indices.length - 1) * stride + 1, indices.step / stride});
  remove_stripes("slice", x, {dim});
  keep_indices(x, dim, {0, indices.length, stride});
}

void apply_select(DistTensor& x, int dim, std::int64_t index) {
  detail::edit_in_place(x, [&](ViewEditor& view) {
    if (view.has_shard) select_index(view.shard, dim, view.held(dim).count_below(index));
    view.strides.select_index(dim, index, view.layout.grain(dim));
    select_index(view.layout, dim, index);
    select_index(view.model, dim, index);
  });
}

void apply_unsqueeze(DistTensor& x, int dim) {
  detail::edit_in_place(x, [&](ViewEditor& view) {
    insert_dim(view.model, dim);
    insert_dim(view.layout, dim, 1);
    view.strides.insert_repeated_dim(dim);
    if (view.has_shard) insert_dim(view.shard, dim);
  });
}

}  // namespace

DistTensor DistTensor::operator[](IndexList entries) const {
  DistTensor result = *this;
  detail::for_each_index_step(
      shape(), entries, [&](int dim, std::int64_t index) { apply_select(result, dim, index); },
      [&](int dim, const Slice& range) { apply_slice(result, dim, range); },
      [&](int dim) { apply_unsqueeze(result, dim); });
  return result;
}

DistTensor slice(const DistTensor& x, std::int64_t dim, const Slice& range) {
  DistTensor result = x;
  apply_slice(result, wrap_dim("slice", dim, x.ndim()), range);
  return result;
}

DistTensor select(const DistTensor& x, std::int64_t dim, std::int64_t index) {
  const int d = wrap_dim("select", dim, x.ndim());
  DistTensor result = x;
  apply_select(result, d, detail::wrap_index("select", index, d, x.shape()[d]));
  return result;
}

DistTensor permute(const DistTensor& x, const Dims& dims) {
  const Dims order = detail::wrap_permutation(dims, x.ndim());
  return detail::edited(x, [&](ViewEditor& view) {
    permute_dims(view.model, order);
    permute_dims(view.layout, order);
    view.strides.permute_dims(order);
    if (view.has_shard) permute_dims(view.shard, order);
  });
}

DistTensor unsqueeze(const DistTensor& x, std::int64_t dim) {
  DistTensor result = x;
  apply_unsqueeze(result, wrap_dim("unsqueeze", dim, x.ndim() + 1));
  return result;
}

DistTensor diagonal(const DistTensor& x, std::int64_t offset, std::int64_t dim1,
                    std::int64_t dim2) {
  const detail::Diagonal line = detail::resolve_diagonal(x.shape(), offset, dim1, dim2);
  if (is_striped(DistAccess::layout(x), line.dim1) ||
      is_striped(DistAccess::layout(x), line.dim2)) {
    DistTensor square = x;
    keep_indices(square, line.dim1, line.along1);
    keep_indices(square, line.dim2, line.along2);
    remove_stripes("diagonal", square, {line.dim1, line.dim2});
    return diagonal(square, 0, line.dim1, line.dim2);
  }
  return detail::edited(x, [&](ViewEditor& view) {
    if (view.has_shard) {
      take_diagonal(view.shard, within_shard(line, view.held(line.dim1).bounds(),
                                             view.held(line.dim2).bounds()));
    }
    take_diagonal(view.layout, line);
    take_diagonal(view.model, line);
    view.strides.take_diagonal(view.layout, line);
  });
}

DistTensor expand(const DistTensor& x, const Dims& shape) {
  return detail::edited(x, [&](ViewEditor& view) {
    expand_to("expand", view.model, shape);
    detail::check_shape("expand", view.model.shape, element_size(x.dtype()));
    const int added = view.model.ndim() - x.ndim();
    for (int d = 0; d < view.model.ndim(); ++d) {
      if (d >= added) {
        if (view.layout.shape[d] == view.model.shape[d]) continue;
        view.strides.select_index(d, 0, 0);
        select_index(view.layout, d, 0);
      }
      view.strides.insert_repeated_dim(d);
      insert_dim(view.layout, d, view.model.shape[d]);
    }
    if (view.stays_present()) expand_to("expand", view.shard, view.local_shape());
  });
}

}  // namespace stridemesh
