#pragma once

// Each view as an edit of a Distribution. Arguments are already checked against the shape.

#include <optional>
#include <string_view>

#include <stridemesh/dense/index.h>
#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

void slice_dim(std::string_view op, Distribution& layout, int dim, const Progression& indices);
void select_index(Distribution& layout, int dim, std::int64_t index);
void insert_dim(Distribution& layout, int dim, std::int64_t size);
void permute_dims(Distribution& layout, const Dims& order);
void join_dims(Distribution& layout, int dim1, int dim2);

/// Pins the Splits of `dim` if each has one owner, so that present ranks hold all of it.
bool try_unsplit(Distribution& layout, int dim);

/// Refuses a dim that is shared out in stripes, which `what` cannot follow with one stride.
void check_not_periodic(std::string_view op, const Distribution& layout, int dim,
                        std::string_view what);

/// The layout under `shape` in which every rank holds the elements that it holds now.
std::optional<Distribution> try_reshape(const Distribution& layout, const Dims& shape);
/// The same as an edit. One that fails leaves `layout` unusable.
bool try_reshape_in_place(Distribution& layout, const Dims& shape);

/// try_reshape where that works. Elsewhere cuts move to the nearest whole rows.
Distribution nearest_reshape(const Distribution& layout, const Dims& shape);

}  // namespace stridemesh::detail
