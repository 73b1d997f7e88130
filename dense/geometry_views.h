#pragma once

// Each view as an edit of a Geometry. Dims and indices are already wrapped; the rest is checked
// here, once for dense and sharded tensors.

#include <algorithm>
#include <optional>
#include <string_view>

#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/geometry.h>
#include <stridemesh/dense/index.h>

namespace stridemesh::detail {

void slice_dim(Geometry& geometry, int dim, const Progression& indices);
void select_index(Geometry& geometry, int dim, std::int64_t index);
void insert_dim(Geometry& geometry, int dim);

/// Wraps `dims` and checks that they name each of `ndim` dims once.
Dims wrap_permutation(const Dims& dims, int ndim);
void permute_dims(Geometry& geometry, const Dims& order);

/// Two dims, and the part of each that a diagonal runs through.
struct Diagonal {
  int dim1;
  int dim2;
  Progression along1;
  Progression along2;

  /// In a list with an entry for each dim, drops those of the two and appends `joint`.
  template <class List, class Entry>
  void replace_dims(List& list, const Entry& joint) const {
    int kept = std::min(dim1, dim2);
    const auto count = static_cast<int>(list.size());
    for (int d = kept + 1; d < count; ++d) {
      if (d != dim1 && d != dim2) list[kept++] = list[d];
    }
    list[kept] = joint;
    list.pop_back();
  }
};
Diagonal resolve_diagonal(const Dims& shape, std::int64_t offset, std::int64_t dim1,
                          std::int64_t dim2);
/// The diagonal becomes the last dim.
void take_diagonal(Geometry& geometry, const Diagonal& line);

void unfold_dim(Geometry& geometry, int dim, std::int64_t size, std::int64_t step);

/// Broadcasts to `shape`, in which -1 keeps a size.
void expand_to(std::string_view op, Geometry& geometry, const Dims& shape);

/// The same elements in row-major order under `shape`, if strides can say so.
std::optional<Geometry> try_view(const Geometry& geometry, const Dims& shape);
/// The same as an edit, which changes nothing if it fails.
bool try_view_in_place(Geometry& geometry, const Dims& shape);
/// try_view_in_place, or an error that names reshape.
void view_in_place(Geometry& geometry, const Dims& shape);

/// Rescales the last dim for elements of another size.
void retype(Geometry& geometry, DType from, DType to);

/// These return the dtype of the result.
DType split_complex(Geometry& geometry, DType dtype);
DType join_complex(Geometry& geometry, DType dtype);

}  // namespace stridemesh::detail
