#pragma once

// The layers that normalize rows. Where a row is sharded, its ranks exchange two numbers for it and
// never the row.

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

template <TensorLike T>
T softmax(const T& x, std::int64_t dim) {
  return detail::run_op(detail::kSoftmaxOp, x, dim);
}

template <TensorLike T>
T log_softmax(const T& x, std::int64_t dim) {
  return detail::run_op(detail::kLogSoftmaxOp, x, dim);
}

/// Normalizes over the last dims, which have `normalized_shape`, and then scales and shifts.
template <TensorLike T>
T layer_norm(const T& x, const Dims& normalized_shape,
             const OptionalTensor<T>& weight = std::nullopt,
             const OptionalTensor<T>& bias = std::nullopt, double eps = 1e-5) {
  return detail::run_op(detail::kLayerNormOp, x, normalized_shape, weight, bias, eps);
}

/// The loss of logits (rows, classes, ...) for the integer classes `target` (rows, ...). Rows whose
/// class is `ignore_index` count for nothing; any other class out of range is an IndexError.
/// `weight` has a factor for each class, and gets no gradient.
template <TensorLike T, TensorLike Target>
T cross_entropy(const T& logits, const Target& target, Reduction reduction = Reduction::mean,
                std::int64_t ignore_index = -100, const OptionalTensor<T>& weight = std::nullopt,
                double label_smoothing = 0) {
  return detail::run_op(detail::kCrossEntropyOp, logits, target, reduction, ignore_index, weight,
                        label_smoothing);
}

}  // namespace stridemesh
