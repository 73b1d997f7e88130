#pragma once

/// @file
/// NumPy's advanced indexing. Negative indices count from the end. One that is out of range throws
/// IndexError and changes nothing. Indices and values are read before anything is written. Into a
/// DistTensor, either may be a DenseTensor that every rank has.

#include <stridemesh/transform/dispatch.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/indexing/masks.h>

namespace stridemesh {
namespace detail {
extern const OpDef &kIndexGetOp, &kIndexPutOp, &kIndexSelectOp, &kIndexAddOp, &kEmbeddingOp;
}  // namespace detail

/// Reads `x[indices]`.
/// @param indices Integers, slices, tensors of integers that broadcast together, and bool masks.
/// @return A new tensor, with its dims in NumPy's order. It is sharded like the indices.
/// @communicates Each rank sends its distinct ids to their owners, and gets those rows back.
///
/// @code
/// const sm::DistTensor rows = sm::index_get(x, {sm::from_vector<int>({3, 0, 3})});
/// assert(rows.shape() == sm::Dims({3, 6}) && sm::item(rows[{0, 0}])->to<float>() == 18);
/// @endcode
template <TensorLike T>
T index_get(const T& x, const AdvancedIndices<T>& indices) {
  return detail::run_op(detail::kIndexGetOp, x, indices);
}

/// Writes `x[indices] = values`.
/// @param values A number, or a tensor that broadcasts.
/// @param accumulate Adds all the values to `x`, in a fixed order. Otherwise the last of repeated
///     indices wins.
/// @return `x`, which keeps its layout.
/// @communicates One row for each of a rank's distinct ids goes to the ranks that hold it. Nothing
///     moves if the indices and values are replicated.
///
/// @code
/// sm::index_put_(x, {x > 20}, 0);
/// assert(sm::item(sm::amax(x))->to<float>() == 20);
/// @endcode
template <TensorLike T, class Values>
T index_put_(const T& x, const AdvancedIndices<T>& indices, const Values& values,
             bool accumulate = false) {
  return detail::run_op(detail::kIndexPutOp, x, indices, values, accumulate);
}

/// Copies the slices of `dim` that the vector `index` names. It communicates as index_get() does.
template <TensorLike T, TensorLike I>
T index_select(const T& x, std::int64_t dim, const I& index) {
  return detail::run_op(detail::kIndexSelectOp, x, dim, index);
}

/// Adds `alpha` times each slice of `source` along `dim` to the slice of `x` that `index` names,
/// and returns `x`. It communicates as index_put_() does.
template <TensorLike T, TensorLike I, TensorLike Source>
T index_add_(const T& x, std::int64_t dim, const I& index, const Source& source,
             const Scalar& alpha = 1) {
  return detail::run_op(detail::kIndexAddOp, x, dim, index, source, alpha);
}

/// Copies `weight[ids]`, for integer ids of any shape. It communicates as index_get() does.
/// @param sparse Makes the weight's gradient hold only the rows that were read.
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
