#pragma once

/// @file
/// The layers that normalize rows. Each returns a new tensor. Where a row is sharded, its ranks
/// exchange two or three numbers for it, and never the row.

#include <cstdint>
#include <optional>
#include <type_traits>

#include <stridemesh/transform/dispatch.h>

namespace stridemesh {
namespace detail {
extern const OpDef &kSoftmaxOp, &kLogSoftmaxOp, &kLayerNormOp, &kCrossEntropyOp;
}  // namespace detail

/// How a loss joins the losses of its rows.
enum class Reduction : std::uint8_t { mean, sum, none };

/// A tensor that may be left out. It takes no part in deducing T.
template <class T>
using OptionalTensor = std::optional<std::type_identity_t<T>>;

/// softmax() is `exp(x)` divided by its sum along `dim`, and log_softmax() is the logarithm of
/// that. The result has the layout of `x`.
/// @code
/// assert(sm::item(sm::softmax(sm::zeros_like(x), 0)[{0, 0}])->to<float>() == 0.25F);
/// @endcode
template <TensorLike T>
T softmax(const T& x, std::int64_t dim) {
  return detail::run_op(detail::kSoftmaxOp, x, dim);
}

template <TensorLike T>
T log_softmax(const T& x, std::int64_t dim) {
  return detail::run_op(detail::kLogSoftmaxOp, x, dim);
}

/// Normalizes over the last dims, multiplies by `weight` and adds `bias`.
/// @param normalized_shape The sizes of those dims, and the shape of the weight and the bias.
/// @param eps It is added to the variance.
/// @throws ValueError if the shape of `x` does not end in `normalized_shape`.
template <TensorLike T>
T layer_norm(const T& x, const Dims& normalized_shape,
             const OptionalTensor<T>& weight = std::nullopt,
             const OptionalTensor<T>& bias = std::nullopt, double eps = 1e-5) {
  return detail::run_op(detail::kLayerNormOp, x, normalized_shape, weight, bias, eps);
}

/// The cross-entropy loss.
/// @param logits They have the shape (rows, classes, ...).
/// @param target The integer class of each row, in the shape (rows, ...).
/// @param ignore_index Rows of this class count for nothing.
/// @param weight A factor for each class. It gets no gradient.
/// @param label_smoothing How much of the target is spread evenly over all classes, from 0 to 1.
/// @throws IndexError if a class is out of range.
/// @throws TypeError unless `target` holds integers.
///
/// @code
/// const sm::DistTensor loss = sm::cross_entropy(x, sm::from_vector<int>({5, 5, 5, 5}));
/// assert(sm::item(loss)->to<float>() < 0.5);
/// @endcode
template <TensorLike T, TensorLike Target>
T cross_entropy(const T& logits, const Target& target, Reduction reduction = Reduction::mean,
                std::int64_t ignore_index = -100, const OptionalTensor<T>& weight = std::nullopt,
                double label_smoothing = 0) {
  return detail::run_op(detail::kCrossEntropyOp, logits, target, reduction, ignore_index, weight,
                        label_smoothing);
}

}  // namespace stridemesh
