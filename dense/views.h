#pragma once

/// @file
/// Views of a DenseTensor. Each shares the storage of `x` and allocates nothing, so a write through
/// the result changes `x`. A dim or an index that is out of range throws IndexError.

#include <optional>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/derived_views.h>

namespace stridemesh {

/// The indices `range` of `dim`. As in Python, the bounds are clipped and the step may be negative.
/// @throws ValueError if the step is 0.
///
/// @code
/// const sm::DenseTensor odd = sm::slice(sm::arange(6), 0, sm::Slice({}, {}, -2));
/// assert(sm::to_vector<int>(odd) == std::vector({5, 3, 1}));
/// @endcode
DenseTensor slice(const DenseTensor& x, std::int64_t dim, const Slice& range);
/// The elements at `index` of `dim`, without that dim.
DenseTensor select(const DenseTensor& x, std::int64_t dim, std::int64_t index);
/// Reorders the dims: dim `i` of the result is dim `dims[i]` of `x`.
/// @throws ValueError unless `dims` names each dim once.
DenseTensor permute(const DenseTensor& x, const Dims& dims);
/// Inserts a dim of size 1, which is `dim` of the result.
DenseTensor unsqueeze(const DenseTensor& x, std::int64_t dim);

/// Removes `dim1` and `dim2` and appends their diagonal as the last dim.
/// @param offset How far the diagonal lies above the main one. It may be negative.
DenseTensor diagonal(const DenseTensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0,
                     std::int64_t dim2 = 1);

/// Sliding windows along `dim`, which then counts the windows. A new last dim runs through each.
/// Windows that overlap cannot be written.
/// @param size The length of a window.
/// @param step The distance between the starts of two windows.
/// @throws ValueError if no window fits, or the step is not positive.
///
/// @code
/// assert(sm::unfold(sm::arange(7), 0, 3, 2).shape() == sm::Dims({3, 3}));
/// @endcode
DenseTensor unfold(const DenseTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step);

/// Repeats dims of size 1, and adds leading dims, with a stride of 0. Repeated elements cannot be
/// written.
/// @param shape The result's shape, in which -1 keeps a size.
/// @throws ValueError if `x` does not broadcast to `shape`.
DenseTensor expand(const DenseTensor& x, const Dims& shape);

/// The same elements under another shape.
/// @param shape It may hold one -1, which stands for the size that fits.
/// @throws ValueError if the number of elements differs, or the strides allow no view. reshape()
///     copies in that case.
DenseTensor view(const DenseTensor& x, const Dims& shape);

/// The same bytes as another dtype. If the element size differs, the last dim is rescaled. No
/// gradient flows through it.
/// @throws ValueError if the last dim must be rescaled and its size or the strides do not allow
///     that.
DenseTensor view(const DenseTensor& x, DType dtype);

/// as_real() shows complex elements as a last dim of (real, imaginary), and as_complex() is the way
/// back.
/// @throws TypeError unless `x` is complex, or for as_complex() float32 or float64.
/// @throws ValueError if the last dim of as_complex() does not have size 2 and stride 1.
DenseTensor as_real(const DenseTensor& x);
DenseTensor as_complex(const DenseTensor& x);

/// A view with any shape and strides within the storage of `x`.
/// @param offset Counted in elements from the start of the storage. By default it is that of `x`.
/// @throws ValueError if an element would lie outside the storage.
DenseTensor as_strided(const DenseTensor& x, const Dims& shape, const Dims& strides,
                       std::optional<std::int64_t> offset = std::nullopt);

}  // namespace stridemesh
