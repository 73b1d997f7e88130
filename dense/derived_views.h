#pragma once

/// @file
/// These views are made of slice(), select(), permute() and as_real(), and serve both types of
/// tensor. They alias `x`. On a DistTensor they move nothing, unless as_real() would for real() and
/// imag().

#include <algorithm>
#include <concepts>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh {

/// A DenseTensor, a DistTensor or an AnyTensor.
template <class T>
concept TensorLike = requires(const T& x) {
  { x.shape() } -> std::same_as<const Dims&>;
  { x.memory_layout() } -> std::same_as<MemoryLayout>;
};

/// An argument that is one dim or a list of them, such as `1` or `{0, -1}`.
struct DimList : Dims {
  /// @private
  using Dims::Dims;
  DimList() = default;
  /// Converts from one dim, or from a list.
  DimList(std::int64_t dim) : Dims{dim} {}
  DimList(const Dims& dims) : Dims(dims) {}
  /// A `keepdim` in the wrong place would name dim 0 or 1.
  template <std::same_as<bool> Flag>
  DimList(Flag) = delete;
};

/// The `length` indices of `dim` from `start`.
/// @throws IndexError if they do not all lie in the dim.
template <TensorLike T>
T narrow(const T& x, std::int64_t dim, std::int64_t start, std::int64_t length) {
  const int d = detail::wrap_dim("narrow", dim, x.ndim());
  const std::int64_t size = x.shape()[d];
  const std::int64_t first = start == size ? size : detail::wrap_index("narrow", start, d, size);
  if (length < 0 || length > size - first) {
    detail::fail<IndexError>("narrow", "length ", length, " from index ", start,
                             " does not fit in dim ", d, " of size ", size);
  }
  return slice(x, d, Slice(first, first + length));
}

/// Reverses the order of the elements along `dims`. Unlike PyTorch's flip, it is a view.
/// @code
/// sm::flip(x, {0})[0] = -1;  // The last row of x.
/// assert(sm::item(x[{3, 0}])->to<float>() == -1);
/// @endcode
template <TensorLike T>
T flip(const T& x, const Dims& dims) {
  const Dims wrapped = detail::wrap_dims("flip", dims, x.ndim());
  const Slice backwards({}, {}, -1);
  T result = wrapped.empty() ? x : slice(x, wrapped[0], backwards);
  for (int k = 1; k < wrapped.ndim(); ++k) result = slice(result, wrapped[k], backwards);
  return result;
}

/// Swaps `dim0` and `dim1`.
template <TensorLike T>
T transpose(const T& x, std::int64_t dim0, std::int64_t dim1) {
  Dims order = detail::memory_order(x.ndim(), MemoryLayout::nchw);
  std::swap(order[detail::wrap_dim("transpose", dim0, x.ndim())],
            order[detail::wrap_dim("transpose", dim1, x.ndim())]);
  return permute(x, order);
}

/// Reverses the order of all dims: Python's `x.T`.
template <TensorLike T>
T transpose(const T& x) {
  Dims order;
  for (int d = x.ndim() - 1; d >= 0; --d) order.push_back(d);
  return permute(x, order);
}

/// Drops those of `dims` whose size is 1. As in PyTorch, an empty list drops none.
template <TensorLike T>
T squeeze(const T& x, const DimList& dims) {
  const Dims named = detail::wrap_dims("squeeze", dims, std::max(x.ndim(), 1));
  T result = x;
  for (int d = x.ndim() - 1; d >= 0; --d) {
    if (x.shape()[d] == 1 && std::ranges::count(named, d) > 0) result = select(result, d, 0);
  }
  return result;
}

/// Drops every dim of size 1.
template <TensorLike T>
T squeeze(const T& x) {
  return squeeze(x, detail::memory_order(x.ndim(), MemoryLayout::nchw));
}

/// Consecutive pieces of the given sizes along `dim`.
/// @throws ValueError unless the sizes add up to that of the dim.
///
/// @code
/// const std::vector<sm::DistTensor> qkv = sm::split(x, {2, 1, 1});
/// assert(qkv[0].shape() == sm::Dims({2, 6}));
/// @endcode
template <TensorLike T>
std::vector<T> split(const T& x, const std::vector<std::int64_t>& sizes, std::int64_t dim = 0) {
  const int d = detail::wrap_dim("split", dim, x.ndim());
  std::vector<T> pieces;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > x.shape()[d] - start) break;
    pieces.push_back(narrow(x, d, start, size));
    start += size;
  }
  if (pieces.size() != sizes.size() || start != x.shape()[d]) {
    detail::fail<ValueError>("split", "the sizes (", detail::join(sizes), ") do not make up dim ",
                             d, " of size ", x.shape()[d]);
  }
  return pieces;
}

template <TensorLike T>
std::vector<T> split(const T& x, std::initializer_list<std::int64_t> sizes, std::int64_t dim = 0) {
  return split(x, std::vector(sizes), dim);
}

/// Pieces of `size` along `dim`. The last may be shorter.
template <TensorLike T>
std::vector<T> split(const T& x, std::int64_t size, std::int64_t dim = 0) {
  const std::int64_t total = x.shape()[detail::wrap_dim("split", dim, x.ndim())];
  if (size < 0 || (size == 0 && total > 0)) {
    detail::fail<ValueError>("split", "the size must be positive, but it is ", size);
  }
  if (total == 0) return {x};
  std::vector<std::int64_t> sizes(total / size, size);
  if (total % size != 0) sizes.push_back(total % size);
  return split(x, sizes, dim);
}

/// select() at each index of `dim`.
template <TensorLike T>
std::vector<T> unbind(const T& x, std::int64_t dim = 0) {
  const int d = detail::wrap_dim("unbind", dim, x.ndim());
  std::vector<T> pieces;
  for (std::int64_t i = 0; i < x.shape()[d]; ++i) pieces.push_back(select(x, d, i));
  return pieces;
}

/// The real parts, or `x` itself if it is not complex.
template <TensorLike T>
T real(const T& x) {
  return is_complex(x.dtype()) ? select(as_real(x), -1, 0) : x;
}

/// The imaginary parts.
/// @throws TypeError unless `x` is complex.
template <TensorLike T>
T imag(const T& x) {
  if (!is_complex(x.dtype())) {
    detail::fail<TypeError>("imag", "the dtype must be complex, not ", x.dtype());
  }
  return select(as_real(x), -1, 1);
}

namespace detail {

/// Takes a basic index into a tensor of `shape` apart, into calls of `on_select(dim, index)`,
/// `on_slice(dim, range)` and `on_unsqueeze(dim)`. Each dim is one of the result so far.
template <class OnSelect, class OnSlice, class OnUnsqueeze>
void for_each_index_step(const Dims& shape, IndexList entries, OnSelect on_select, OnSlice on_slice,
                         OnUnsqueeze on_unsqueeze) {
  const int skipped = ellipsis_dims(entries, shape.ndim());
  int dim = 0;
  int axis = 0;  // In `shape`, for errors.
  for (const Index& entry : entries) {
    if (const auto* index = std::get_if<std::int64_t>(&entry)) {
      on_select(dim, wrap_index("index", *index, axis, shape[axis]));
      ++axis;
    } else if (const auto* range = std::get_if<Slice>(&entry)) {
      if (range->start || range->stop || range->step != 1) on_slice(dim, *range);
      ++dim;
      ++axis;
    } else if (std::holds_alternative<NewAxis>(entry)) {
      on_unsqueeze(dim++);
    } else {
      dim += skipped;
      axis += skipped;
    }
  }
}

}  // namespace detail
}  // namespace stridemesh
