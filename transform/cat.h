#pragma once

#include <vector>

#include <stridemesh/dense/views.h>

namespace stridemesh {

/// Joins tensors along `dim` into a new one, of their promoted dtype.
/// @throws ValueError if the list is empty, or the other dims or the types of device differ.
DenseTensor cat(const std::vector<DenseTensor>& tensors, std::int64_t dim = 0);

/// Joins tensors of one shape along a new `dim`.
DenseTensor stack(const std::vector<DenseTensor>& tensors, std::int64_t dim = 0);

namespace detail {

/// The result of joining tensors, as far as their metadata decides it.
struct Joined {
  int dim;
  Dims shape;
  DType dtype;
  MemoryLayout layout;
  std::vector<std::int64_t> sizes;  ///< Of each input along `dim`.
};

template <TensorLike T>
Joined describe_cat(std::string_view op, const std::vector<T>& tensors, std::int64_t dim) {
  if (tensors.empty()) fail<ValueError>(op, "the list of tensors is empty");
  const T& first = tensors.front();
  Joined result{
      wrap_dim(op, dim, first.ndim()), first.shape(), first.dtype(), first.memory_layout(), {}};
  result.shape[result.dim] = 0;
  for (const T& x : tensors) {
    Dims others = x.shape();
    if (x.ndim() == first.ndim()) others[result.dim] = result.shape[result.dim];
    if (others != result.shape) {
      fail<ValueError>(op, "tensor ", result.sizes.size(), " has shape ", x.shape(),
                       ", which differs from shape ", first.shape(), " outside dim ", result.dim);
    }
    if (x.device().type != first.device().type) {
      fail<ValueError>(op, "tensor ", result.sizes.size(), " is on ", x.device().type,
                       ", but tensor 0 is on ", first.device().type);
    }
    result.sizes.push_back(x.shape()[result.dim]);
    result.shape[result.dim] += result.sizes.back();
    result.dtype = promote_types(result.dtype, x.dtype());
    if (x.memory_layout() != result.layout) result.layout = MemoryLayout::nchw;
  }
  return result;
}

/// The tensors with the new dim of a stack.
template <TensorLike T>
std::vector<T> unsqueeze_all(std::string_view op, const std::vector<T>& tensors, std::int64_t dim) {
  std::vector<T> result;
  for (const T& x : tensors) {
    if (x.shape() != tensors.front().shape()) {
      fail<ValueError>(op, "tensor ", result.size(), " has shape ", x.shape(),
                       ", but tensor 0 has shape ", tensors.front().shape());
    }
    result.push_back(unsqueeze(x, wrap_dim(op, dim, x.ndim() + 1)));
  }
  return result;
}

}  // namespace detail
}  // namespace stridemesh
