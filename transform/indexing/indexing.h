#pragma once

// NumPy's advanced indexing and its gradients, for DenseTensor and DistTensor alike.
// docs/indexing.md has the rules, and says what communicates.
//
// Negative indices count from the end. One that is out of range throws IndexError and changes
// nothing. Indices and values are read before anything is written. Into a DistTensor, either may be
// a DenseTensor that every rank has.

#include <utility>
#include <vector>

#include <stridemesh/transform/indexing/dense_ops.h>
#include <stridemesh/transform/view_grads.h>

namespace stridemesh {

/// The entries of an advanced index, such as `{rows, Slice(), mask}`.
template <class T>
using AdvancedIndices = std::vector<AdvancedIndex<T>>;

namespace detail {

/// `x[:, ..., :, ids]`, with the ids at `dim`.
template <TensorLike T, TensorLike I>
Selection<T> select_along(std::string_view op, const T& x, std::int64_t dim, const I& ids,
                          int most_dims = kMaxDims) {
  AdvancedIndices<T> entries(wrap_dim(op, dim, x.ndim()), Slice());
  if (!is_integer(ids.dtype())) fail<TypeError>(op, "indices must be integers, not ", ids.dtype());
  if (ids.ndim() > most_dims) {
    fail<ValueError>(op, "the index must have one dim, but its shape is ", ids.shape());
  }
  entries.emplace_back(most_dims == 1 && ids.ndim() == 0 ? unsqueeze(ids, 0) : ids);
  return IndexOps<T>::resolve(op, x, entries);
}

template <TensorLike T>
T zero_grad(const T& x, const T& dout) {
  return fill_(new_grad(x, dout), 0);
}

template <TensorLike T>
void accumulate_grad(const Selection<T>& in_grad, const T& dout) {
  check_grad_shape(in_grad.op, in_grad.shape, dout.shape());
  IndexOps<T>::write(in_grad, dout, true);
}

}  // namespace detail

/// `x[indices]`, as a new tensor.
template <TensorLike T>
T index_get(const T& x, const AdvancedIndices<T>& indices) {
  return detail::IndexOps<T>::read(detail::IndexOps<T>::resolve("index_get", x, indices));
}

/// `x[indices] = values`, for a number or a tensor that broadcasts. Of repeated indices the last
/// wins; with `accumulate` all are added to x, in a fixed order. Returns x.
template <TensorLike T, class Values>
T index_put_(const T& x, const AdvancedIndices<T>& indices, const Values& values,
             bool accumulate = false) {
  using Ops = detail::IndexOps<T>;
  constexpr std::string_view kOp = "index_put_";
  const T source = Ops::operand(kOp, x, values);
  const Dims& shape = source.shape();
  Ops::write(Ops::resolve(kOp, x, indices, &shape), source, accumulate);
  return x;
}

/// The slices of `dim` that a list of indices names.
template <TensorLike T, TensorLike I>
T index_select(const T& x, std::int64_t dim, const I& index) {
  return detail::IndexOps<T>::read(detail::select_along("index_select", x, dim, index, 1));
}

/// Adds `alpha` times each slice of `source` along `dim` to the slice that `index` names. Returns
/// x.
template <TensorLike T, TensorLike I, TensorLike Source>
T index_add_(const T& x, std::int64_t dim, const I& index, const Source& source,
             const Scalar& alpha = 1) {
  using Ops = detail::IndexOps<T>;
  constexpr std::string_view kOp = "index_add_";
  const detail::Selection<T> selection = detail::select_along(kOp, x, dim, index, 1);
  if (source.shape() != selection.shape) {
    detail::fail<ValueError>(kOp, "the source has shape ", source.shape(),
                             ", but the index selects shape ", selection.shape);
  }
  Ops::write(selection, Ops::scaled(kOp, Ops::operand(kOp, x, source), alpha, x.dtype()), true);
  return x;
}

/// `weight[ids]`, for integer ids of any shape.
template <TensorLike T, TensorLike I>
T embedding(const T& weight, const I& ids) {
  return detail::IndexOps<T>::read(detail::select_along("embedding", weight, 0, ids));
}

// The gradients follow view_grads.h. Those of repeated reads add up.

template <TensorLike T>
T index_get_grad(const T& x, const T& dout, const AdvancedIndices<T>& indices) {
  T grad = detail::zero_grad(x, dout);
  const detail::Selection<T> in_grad =
      detail::IndexOps<T>::resolve("index_get_grad", grad, indices);
  if (in_grad.table.is_read_only()) {  // The layout of x has no view for one of the slices.
    return copy_(grad, index_get_grad(detail::GradOps<T>::with_every_view(x), dout, indices));
  }
  detail::accumulate_grad(in_grad, dout);
  return grad;
}

template <TensorLike T, TensorLike I>
T index_select_grad(const T& x, const T& dout, std::int64_t dim, const I& index) {
  T grad = detail::zero_grad(x, dout);
  detail::accumulate_grad(detail::select_along("index_select_grad", grad, dim, index, 1), dout);
  return grad;
}

/// As large as the table. embedding_sparse_grad has only the rows that were read.
template <TensorLike T, TensorLike I>
T embedding_grad(const T& weight, const T& dout, const I& ids) {
  T grad = detail::zero_grad(weight, dout);
  detail::accumulate_grad(detail::select_along("embedding_grad", grad, 0, ids), dout);
  return grad;
}

/// The gradients of x and of `values`. Without `accumulate`, only the write that won gets one.
template <TensorLike T>
std::pair<T, T> index_put_grad(const T& x, const T& dout, const AdvancedIndices<T>& indices,
                               const T& values, bool accumulate = false) {
  using Ops = detail::IndexOps<T>;
  constexpr std::string_view kOp = "index_put_grad";
  T grad = detail::scattered_grad(kOp, x, dout, [](const T& g) { return g; });
  const detail::Selection<T> selection = Ops::resolve(kOp, grad, indices);
  detail::check_assignable(kOp, selection.shape, values.shape());
  const T picked =
      Ops::read(selection, accumulate ? detail::Items::all : detail::Items::last_of_each_key);
  if (!accumulate) Ops::write(selection, Ops::operand(kOp, grad, 0), false);
  return {std::move(grad), copy_grad(values, picked)};
}

/// The gradients of x and of `source`.
template <TensorLike T, TensorLike I>
std::pair<T, T> index_add_grad(const T& x, const T& dout, std::int64_t dim, const I& index,
                               const T& source, const Scalar& alpha = 1) {
  using Ops = detail::IndexOps<T>;
  constexpr std::string_view kOp = "index_add_grad";
  T grad = detail::scattered_grad(kOp, x, dout, [](const T& g) { return g; });
  const T picked = Ops::read(detail::select_along(kOp, grad, dim, index, 1));
  return {std::move(grad),
          detail::scattered_grad(kOp, source, Ops::scaled(kOp, picked, alpha, x.dtype()),
                                 [](const T& g) { return g; })};
}

}  // namespace stridemesh
