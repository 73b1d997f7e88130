#pragma once

// Each view as an edit of a Distribution. Arguments are already checked against the shape.

#include <optional>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dense/index.h>
#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

/// A step other than 1 or -1 needs a dim that is not striped.
void slice_dim(Distribution& layout, int dim, const Progression& indices);
void select_index(Distribution& layout, int dim, std::int64_t index);
void insert_dim(Distribution& layout, int dim, std::int64_t size);
void permute_dims(Distribution& layout, const Dims& order);
/// Neither dim is striped.
void take_diagonal(Distribution& layout, const Diagonal& line);

/// If each Split of `dim` has one owner, marks it as held by one rank, which leaves `dim`
/// unsharded.
bool try_unsplit(Distribution& layout, int dim);

/// Whether the owners of `dim` repeat with a period. A shard then has no one stride for every
/// second index, or for a diagonal.
bool is_striped(const Distribution& layout, int dim);

/// `layout`, with default shard boundaries on `dim` if that is striped.
Distribution without_stripes(Distribution layout, int dim);

/// The layout under `shape` in which every rank holds the elements that it holds now.
std::optional<Distribution> try_reshape(const Distribution& layout, const Dims& shape);
/// The same as an edit. One that fails leaves `layout` unusable.
bool try_reshape_in_place(Distribution& layout, const Dims& shape);

/// try_reshape where that works. Elsewhere shard boundaries move to the nearest whole rows.
Distribution nearest_reshape(const Distribution& layout, const Dims& shape);

}  // namespace stridemesh::detail
