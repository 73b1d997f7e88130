#pragma once

// NumPy's advanced indexing. docs/indexing.md has the rules, and says what communicates.
//
// Negative indices count from the end. One that is out of range throws IndexError and changes
// nothing. Indices and values are read before anything is written. Into a DistTensor, either may be
// a DenseTensor that every rank has.

#include <stridemesh/transform/dispatch.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/indexing/masks.h>

namespace stridemesh {
namespace detail {
extern const OpDef &kIndexGetOp, &kIndexPutOp, &kIndexSelectOp, &kIndexAddOp, &kEmbeddingOp;
}  // namespace detail

/// `x[indices]`, as a new tensor.
template <TensorLike T>
T index_get(const T& x, const AdvancedIndices<T>& indices) {
  return detail::run_op(detail::kIndexGetOp, x, indices);
}

/// `x[indices] = values`, for a number or a tensor that broadcasts. Of repeated indices the last
/// wins; with `accumulate` all are added to x, in a fixed order. Returns x.
template <TensorLike T, class Values>
T index_put_(const T& x, const AdvancedIndices<T>& indices, const Values& values,
             bool accumulate = false) {
  return detail::run_op(detail::kIndexPutOp, x, indices, values, accumulate);
}

/// The slices of `dim` that a list of indices names.
template <TensorLike T, TensorLike I>
T index_select(const T& x, std::int64_t dim, const I& index) {
  return detail::run_op(detail::kIndexSelectOp, x, dim, index);
}

/// Adds `alpha` times each slice of `source` along `dim` to the slice that `index` names. Returns
/// x.
template <TensorLike T, TensorLike I, TensorLike Source>
T index_add_(const T& x, std::int64_t dim, const I& index, const Source& source,
             const Scalar& alpha = 1) {
  return detail::run_op(detail::kIndexAddOp, x, dim, index, source, alpha);
}

/// `weight[ids]`, for integer ids of any shape. With `sparse`, the weight's gradient holds only the
/// rows that were read.
template <TensorLike T, TensorLike I>
T embedding(const T& weight, const I& ids, bool sparse = false) {
  return detail::run_op(detail::kEmbeddingOp, weight, ids, sparse);
}

namespace detail {
/// The sparse gradient of an embedding. The weight's elements are not used.
SelectedRowsOf<AnyTensor> rows_read(std::string_view op, const AnyTensor& weight,
                                    const AnyTensor& dout, const AnyTensor& ids);
}  // namespace detail

}  // namespace stridemesh
