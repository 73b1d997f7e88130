#pragma once

/// @file
/// The gradients of single ops, without autograd. `NAME_grad(x, dout, args...)` is the gradient of
/// `NAME(x, args...)` when its result has the gradient `dout`, which may have any layout. A
/// gradient is a new tensor with its input's shape, dtype and layout. In those of arithmetic,
/// Partial axes are replicated.

#include <optional>
#include <utility>
#include <vector>

#include <stridemesh/transform/ops/copies.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/layers.h>
#include <stridemesh/transform/ops/matmul.h>
#include <stridemesh/transform/ops/reductions.h>

namespace stridemesh {
namespace detail {

/// The gradient of each tensor that has one, in the order of the parameters. A number that stands
/// for a tensor counts as one with no dims.
OpResults gradients_of(const OpDef& op, std::span<const OpArg> values, const AnyTensor& dout);

template <TensorLike T, class... Args>
std::vector<T> grads(const OpDef& op, const T& dout, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  return typed_list<T>(gradients_of(op, values, AnyTensor::borrow(dout)));
}

template <TensorLike T, class... Args>
std::pair<T, T> grad_pair(const OpDef& op, const T& dout, const Args&... args) {
  const std::vector<T> both = grads(op, dout, args...);
  return {both[0], both[1]};
}

}  // namespace detail

#define STRIDEMESH_UNARY_GRAD(name, definition)           \
  template <TensorLike T>                                 \
  T name##_grad(const T& x, const T& dout) {              \
    return detail::grads(detail::definition, dout, x)[0]; \
  }
#define STRIDEMESH_BINARY_GRAD(name, definition)                       \
  template <TensorLike T>                                              \
  std::pair<T, T> name##_grad(const T& a, const T& dout, const T& b) { \
    return detail::grad_pair(detail::definition, dout, a, b);          \
  }

/// neg_grad(), exp_grad(), log_grad(), sqrt_grad(), tanh_grad(), sigmoid_grad(), relu_grad(),
/// gelu_grad() and silu_grad() take the op's input, not its result.
/// @code
/// assert(sm::item(sm::sum(sm::relu_grad(x, sm::ones_like(x))))->to<float>() == 23);
/// @endcode
STRIDEMESH_UNARY_GRAD(neg, kNegOp)
STRIDEMESH_UNARY_GRAD(exp, kExpOp)
STRIDEMESH_UNARY_GRAD(log, kLogOp)
STRIDEMESH_UNARY_GRAD(sqrt, kSqrtOp)
STRIDEMESH_UNARY_GRAD(tanh, kTanhOp)
STRIDEMESH_UNARY_GRAD(sigmoid, kSigmoidOp)
STRIDEMESH_UNARY_GRAD(relu, kReluOp)
STRIDEMESH_UNARY_GRAD(gelu, kGeluOp)
STRIDEMESH_UNARY_GRAD(silu, kSiluOp)
/// add_grad(), sub_grad(), mul_grad(), div_grad() and matmul_grad() return the gradients of `a` and
/// of `b`. Each is summed over the dims that its operand was broadcast along.
STRIDEMESH_BINARY_GRAD(add, kAddOp)
STRIDEMESH_BINARY_GRAD(sub, kSubOp)
STRIDEMESH_BINARY_GRAD(mul, kMulOp)
STRIDEMESH_BINARY_GRAD(div, kDivOp)
STRIDEMESH_BINARY_GRAD(matmul, kMatmulOp)

#undef STRIDEMESH_UNARY_GRAD
#undef STRIDEMESH_BINARY_GRAD

/// sum_grad() and mean_grad() spread `dout` over the dims that were reduced.
template <TensorLike T>
T sum_grad(const T& x, const T& dout, const DimList& dims = {}, bool keepdim = false) {
  return detail::grads(detail::kSumOp, dout, x, dims, keepdim)[0];
}

template <TensorLike T>
T mean_grad(const T& x, const T& dout, const DimList& dims = {}, bool keepdim = false) {
  return detail::grads(detail::kMeanOp, dout, x, dims, keepdim)[0];
}

/// softmax_grad() and log_softmax_grad() take the op's input, not its result.
template <TensorLike T>
T softmax_grad(const T& x, const T& dout, std::int64_t dim) {
  return detail::grads(detail::kSoftmaxOp, dout, x, dim)[0];
}

template <TensorLike T>
T log_softmax_grad(const T& x, const T& dout, std::int64_t dim) {
  return detail::grads(detail::kLogSoftmaxOp, dout, x, dim)[0];
}

/// What layer_norm_grad() returns.
template <TensorLike T>
struct LayerNormGrads {
  /// The gradient of `x`, and those of the `weight` and the `bias` if they were given.
  T x;
  std::optional<T> weight;
  std::optional<T> bias;
};

/// The gradients of layer_norm().
template <TensorLike T>
LayerNormGrads<T> layer_norm_grad(const T& x, const T& dout, const Dims& normalized_shape,
                                  const OptionalTensor<T>& weight = std::nullopt,
                                  const OptionalTensor<T>& bias = std::nullopt, double eps = 1e-5) {
  const auto found =
      detail::grads(detail::kLayerNormOp, dout, x, normalized_shape, weight, bias, eps);
  return {found[0], weight ? found[1] : weight, bias ? found.back() : bias};
}

/// The gradient of the logits of cross_entropy().
template <TensorLike T, TensorLike Target>
T cross_entropy_grad(const T& logits, const T& dout, const Target& target,
                     Reduction reduction = Reduction::mean, std::int64_t ignore_index = -100,
                     const OptionalTensor<T>& weight = std::nullopt, double label_smoothing = 0) {
  return detail::grads(detail::kCrossEntropyOp, dout, logits, target, reduction, ignore_index,
                       weight, label_smoothing)[0];
}

/// cat_grad() and stack_grad() return one gradient for each input.
template <TensorLike T>
std::vector<T> cat_grad(const std::vector<T>& tensors, const T& dout, std::int64_t dim = 0) {
  return detail::grads(detail::kCatOp, dout, tensors, dim);
}

template <TensorLike T>
std::vector<T> stack_grad(const std::vector<T>& tensors, const T& dout, std::int64_t dim = 0) {
  return detail::grads(detail::kStackOp, dout, tensors, dim);
}

/// index_get_grad() and index_select_grad() add up the terms of repeated indices.
template <TensorLike T>
T index_get_grad(const T& x, const T& dout, const AdvancedIndices<T>& indices) {
  return detail::grads(detail::kIndexGetOp, dout, x, indices)[0];
}

template <TensorLike T, TensorLike I>
T index_select_grad(const T& x, const T& dout, std::int64_t dim, const I& index) {
  return detail::grads(detail::kIndexSelectOp, dout, x, dim, index)[0];
}

/// The gradient of the whole table. embedding_sparse_grad() has only the rows that were read.
template <TensorLike T, TensorLike I>
T embedding_grad(const T& weight, const T& dout, const I& ids) {
  return detail::grads(detail::kEmbeddingOp, dout, weight, ids, false)[0];
}

/// The gradients of x and of `values`, which are as for index_put_. Without `accumulate`, only the
/// write that won gets one.
template <TensorLike T, TensorOrNumber Values>
std::pair<T, T> index_put_grad(const T& x, const T& dout, const AdvancedIndices<T>& indices,
                               const Values& values, bool accumulate = false) {
  return detail::grad_pair(detail::kIndexPutOp, dout, x, indices, values, accumulate);
}

/// The gradients of x and of `source`.
template <TensorLike T, TensorLike I, TensorLike Source>
std::pair<T, T> index_add_grad(const T& x, const T& dout, std::int64_t dim, const I& index,
                               const Source& source, const Scalar& alpha = 1) {
  return detail::grad_pair(detail::kIndexAddOp, dout, x, dim, index, source, alpha);
}

}  // namespace stridemesh
