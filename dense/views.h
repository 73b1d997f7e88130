#pragma once

// Views of a DenseTensor. Each shares its base's storage and allocates nothing. The views that are
// built from these are in derived_views.h.

#include <optional>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/derived_views.h>

namespace stridemesh {

DenseTensor slice(const DenseTensor& x, std::int64_t dim, const Slice& range);
DenseTensor select(const DenseTensor& x, std::int64_t dim, std::int64_t index);
DenseTensor permute(const DenseTensor& x, const Dims& dims);
DenseTensor unsqueeze(const DenseTensor& x, std::int64_t dim);

/// Removes dim1 and dim2 and appends their diagonal. A positive offset is above the main one.
DenseTensor diagonal(const DenseTensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0,
                     std::int64_t dim2 = 1);

/// Windows of `size` elements, `step` apart, along `dim`. The last dim runs through a window.
DenseTensor unfold(const DenseTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step);

/// Repeats dims of size 1 and adds leading dims. -1 keeps a size.
DenseTensor expand(const DenseTensor& x, const Dims& shape);

/// The same elements under another shape, which may hold one -1. Throws where reshape() copies.
DenseTensor view(const DenseTensor& x, const Dims& shape);

/// The same bytes as another dtype. If the element size differs, the last dim is rescaled.
DenseTensor view(const DenseTensor& x, DType dtype);

/// Complex elements as a last dim of (real, imaginary), and back.
DenseTensor as_real(const DenseTensor& x);
DenseTensor as_complex(const DenseTensor& x);

/// Any geometry within the storage. `offset` counts from the storage's start and defaults to x's.
DenseTensor as_strided(const DenseTensor& x, const Dims& shape, const Dims& strides,
                       std::optional<std::int64_t> offset = std::nullopt);

}  // namespace stridemesh
