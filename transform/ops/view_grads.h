#pragma once

/// @file
/// The gradients of views, copies and writes, without autograd. They read only the metadata of `x`,
/// and `dout` may have any layout. The result is a new tensor with the shape, dtype, memory layout
/// and DistAttr of `x`. The part of `dout` that is not where `x` is moves there. A `dout` of the
/// wrong shape throws ValueError.

#include <utility>
#include <vector>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/overlap_grads.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh {
namespace detail {

/// An uninitialised gradient for x, on dout's device. x need have no storage.
template <TensorLike T>
T new_grad(const T& x, const T& dout, GradLayout layout = GradLayout::same) {
  const AnyTensor input = AnyTensor::borrow(x);
  return input.type().empty_grad("grad", input, dout.device(), layout).template as<T>();
}

/// For a view that reaches no element twice: zeros, with dout written through the view.
template <TensorLike T, class View>
T scattered_grad(std::string_view op, const T& x, const T& dout, View view_of) {
  T grad = new_grad(x, dout);
  const T place = view_of(grad);
  check_grad_shape(op, place.shape(), dout.shape());
  if (place.is_read_only()) {  // The layout of x has no such view.
    return copy_(grad, scattered_grad(op, new_grad(x, dout, GradLayout::balanced), dout, view_of));
  }
  if (place.nbytes() < grad.nbytes()) fill_(grad, 0);
  copy_(place, dout);
  return grad;
}

/// For views that together reach every element once.
template <TensorLike T>
void write_pieces(std::string_view op, const std::vector<T>& places, const std::vector<T>& douts) {
  if (places.size() != douts.size()) {
    fail<ValueError>(op, "there are ", douts.size(), " gradients for ", places.size(), " results");
  }
  for (std::size_t i = 0; i < places.size(); ++i) {
    check_grad_shape(op, places[i].shape(), douts[i].shape());
  }
  copy_many_(places, douts);
}

template <TensorLike T>
T new_grad(std::string_view op, const T& x, const std::vector<T>& douts) {
  if (douts.empty() && x.numel() > 0) fail<ValueError>(op, "the list of gradients is empty");
  return new_grad(x, douts.empty() ? x : douts.front());
}

}  // namespace detail

/// The gradient of `x[index]`, or of slice(): zeros, with `dout` written through the same view.
/// narrow_grad(), select_grad(), flip_grad() and permute_grad() do the same for their views.
/// @code
/// const sm::DistTensor dx = sm::select_grad(x, sm::ones_like(x[3]), 0, 3);
/// assert(dx.dist_attr() == x.dist_attr() && sm::item(sm::sum(dx))->to<float>() == 6);
/// @endcode
template <TensorLike T>
T slice_grad(const T& x, const T& dout, IndexList index) {
  return detail::scattered_grad("slice_grad", x, dout, [&](const T& g) { return g[index]; });
}

template <TensorLike T>
T slice_grad(const T& x, const T& dout, std::int64_t dim, const Slice& range) {
  return detail::scattered_grad("slice_grad", x, dout,
                                [&](const T& g) { return slice(g, dim, range); });
}

template <TensorLike T>
T narrow_grad(const T& x, const T& dout, std::int64_t dim, std::int64_t start,
              std::int64_t length) {
  return detail::scattered_grad("narrow_grad", x, dout,
                                [&](const T& g) { return narrow(g, dim, start, length); });
}

template <TensorLike T>
T select_grad(const T& x, const T& dout, std::int64_t dim, std::int64_t index) {
  return detail::scattered_grad("select_grad", x, dout,
                                [&](const T& g) { return select(g, dim, index); });
}

template <TensorLike T>
T flip_grad(const T& x, const T& dout, const Dims& dims) {
  return detail::scattered_grad("flip_grad", x, dout, [&](const T& g) { return flip(g, dims); });
}

template <TensorLike T>
T permute_grad(const T& x, const T& dout, const Dims& dims) {
  return detail::scattered_grad("permute_grad", x, dout,
                                [&](const T& g) { return permute(g, dims); });
}

/// The gradient of transpose(), with two dims or with none.
template <TensorLike T, std::integral... Dim>
T transpose_grad(const T& x, const T& dout, Dim... dims) {
  return detail::scattered_grad("transpose_grad", x, dout,
                                [&](const T& g) { return transpose(g, dims...); });
}

/// Zeros, with `dout` on the diagonal.
template <TensorLike T>
T diagonal_grad(const T& x, const T& dout, std::int64_t offset = 0, std::int64_t dim1 = 0,
                std::int64_t dim2 = 1) {
  return detail::scattered_grad("diagonal_grad", x, dout,
                                [&](const T& g) { return diagonal(g, offset, dim1, dim2); });
}

/// squeeze_grad() and unsqueeze_grad() give `dout` the shape of `x`.
template <TensorLike T>
T squeeze_grad(const T& x, const T& dout, const DimList& dims) {
  return detail::scattered_grad("squeeze_grad", x, dout,
                                [&](const T& g) { return squeeze(g, dims); });
}

template <TensorLike T>
T squeeze_grad(const T& x, const T& dout) {
  return squeeze_grad(x, dout, detail::memory_order(x.ndim(), MemoryLayout::nchw));
}

template <TensorLike T>
T unsqueeze_grad(const T& x, const T& dout, std::int64_t dim) {
  return detail::scattered_grad("unsqueeze_grad", x, dout,
                                [&](const T& g) { return unsqueeze(g, dim); });
}

/// as_real_grad(), real_grad(), imag_grad() and as_complex_grad() write `dout` to the parts that
/// the view shows.
template <TensorLike T>
T as_real_grad(const T& x, const T& dout) {
  return detail::scattered_grad("as_real_grad", x, dout, [](const T& g) { return as_real(g); });
}

template <TensorLike T>
T real_grad(const T& x, const T& dout) {
  return detail::scattered_grad("real_grad", x, dout, [](const T& g) { return real(g); });
}

template <TensorLike T>
T imag_grad(const T& x, const T& dout) {
  return detail::scattered_grad("imag_grad", x, dout, [](const T& g) { return imag(g); });
}

template <TensorLike T>
T as_complex_grad(const T& x, const T& dout) {
  detail::Geometry joined = detail::Geometry::dense(x.shape());
  join_complex(joined, x.dtype());
  detail::check_grad_shape("as_complex_grad", joined.shape, dout.shape());
  return copy_(detail::new_grad(x, dout), as_real(dout));
}

/// reshape_grad(), view_grad() and flatten_grad() give `dout` the shape of `x`.
template <TensorLike T>
T reshape_grad(const T& x, const T& dout, const Dims& shape) {
  detail::check_grad_shape("reshape_grad", detail::infer_shape("reshape_grad", x.shape(), shape),
                           dout.shape());
  const AnyTensor grad(detail::new_grad(x, dout));
  if (const std::optional<AnyTensor> place = grad.type().view_if_any(grad, dout.shape())) {
    copy_(place->as<T>(), dout);
    return grad.as<T>();
  }
  return copy_(grad.as<T>(), reshape(dout, x.shape()));
}

template <TensorLike T>
T view_grad(const T& x, const T& dout, const Dims& shape) {
  return reshape_grad(x, dout, shape);
}

template <TensorLike T>
T flatten_grad(const T& x, const T& dout, std::int64_t start_dim = 0, std::int64_t end_dim = -1) {
  return reshape_grad(x, dout, detail::flattened_shape(x.shape(), start_dim, end_dim));
}

/// split_grad() and unbind_grad() take a gradient for each piece, and join them.
template <TensorLike T>
T split_grad(const T& x, const std::vector<T>& douts, std::int64_t dim = 0) {
  T grad = detail::new_grad("split_grad", x, douts);
  std::vector<std::int64_t> sizes;
  sizes.reserve(douts.size());
  for (const T& dout : douts) sizes.push_back(dout.size(dim));
  detail::write_pieces("split_grad", split(grad, sizes, dim), douts);
  return grad;
}

template <TensorLike T>
T unbind_grad(const T& x, const std::vector<T>& douts, std::int64_t dim = 0) {
  T grad = detail::new_grad("unbind_grad", x, douts);
  detail::write_pieces("unbind_grad", unbind(grad, dim), douts);
  return grad;
}

/// The gradient of the source of copy_, and so of clone, contiguous, to and reshard.
template <TensorLike T>
T copy_grad(const T& source, const T& dout) {
  const int dropped = detail::check_assignable("copy_grad", dout.shape(), source.shape());
  T padded = dout;
  for (int d = 0; d < dropped; ++d) padded = unsqueeze(padded, 0);
  if (padded.shape() == source.shape()) return copy_(detail::new_grad(source, dout), padded);
  return expand_grad(source, padded, padded.shape());
}

/// The gradient of x through `x[index] = number`: dout, with zeros where it was overwritten.
template <TensorLike T>
T setitem_grad(const T& x, const T& dout, IndexList index) {
  T grad = detail::scattered_grad("setitem_grad", x, dout, [](const T& g) { return g; });
  fill_(grad[index], 0);
  return grad;
}

/// The gradients of x and of `value` through `x[index] = value`.
template <TensorLike T>
std::pair<T, T> setitem_grad(const T& x, const T& dout, IndexList index, const T& value) {
  T grad = setitem_grad(x, dout, index);
  return {std::move(grad), copy_grad(value, dout[index])};
}

}  // namespace stridemesh
