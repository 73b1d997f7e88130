#pragma once

// Gradients of the layers, in the form of grads.h. Each works its rows' statistics out again.

#include <optional>

#include <stridemesh/transform/compute/grads.h>

namespace stridemesh {

template <TensorLike T>
T softmax_grad(const T& x, const T& dout, std::int64_t dim) {
  constexpr std::string_view kOp = "softmax_grad";
  detail::check_dout(kOp, x, dout, x.shape());
  const detail::ShiftedRows<T> rows(kOp, x, dim);
  const T g = detail::ComputeOps<T>::placed_like(kOp, x, dout);
  const T y = rows.probabilities();
  const T terms = y * g;
  return detail::summed_grad(kOp, x, terms - y * rows.over.statistic(terms, ReduceOp::sum));
}

template <TensorLike T>
T log_softmax_grad(const T& x, const T& dout, std::int64_t dim) {
  constexpr std::string_view kOp = "log_softmax_grad";
  detail::check_dout(kOp, x, dout, x.shape());
  const detail::ShiftedRows<T> rows(kOp, x, dim);
  const T g = detail::ComputeOps<T>::placed_like(kOp, x, dout);
  return detail::summed_grad(kOp, x,
                             g - mul_(rows.probabilities(), rows.over.statistic(g, ReduceOp::sum)));
}

template <TensorLike T>
struct LayerNormGrads {
  T x;
  std::optional<T> weight;
  std::optional<T> bias;
};

template <TensorLike T>
LayerNormGrads<T> layer_norm_grad(const T& x, const T& dout, const Dims& normalized_shape,
                                  const OptionalTensor<T>& weight = std::nullopt,
                                  const OptionalTensor<T>& bias = std::nullopt, double eps = 1e-5) {
  constexpr std::string_view kOp = "layer_norm_grad";
  detail::check_dout(kOp, x, dout, x.shape());
  const detail::NormalizedRows<T> rows(kOp, x, normalized_shape, weight, bias, eps);
  const T g = detail::widened(kOp, detail::ComputeOps<T>::placed_like(kOp, x, dout));
  const T scaled = weight ? mul_(clone(g), *weight) : g;
  const T dx = scaled - rows.mean_of(scaled);
  dx -= rows.values * rows.mean_of(scaled * rows.values);
  LayerNormGrads<T> grads{detail::summed_grad(kOp, x, mul_(dx, rows.inverse_deviation)), {}, {}};
  if (weight) grads.weight = detail::summed_grad(kOp, *weight, g * rows.values);
  if (bias) grads.bias = detail::summed_grad(kOp, *bias, g, false);
  return grads;
}

template <TensorLike T, TensorLike Target>
T cross_entropy_grad(const T& logits, const T& dout, const Target& target,
                     Reduction reduction = Reduction::mean, std::int64_t ignore_index = -100) {
  constexpr std::string_view kOp = "cross_entropy_grad";
  const bool by_row = reduction == Reduction::none;
  detail::check_dout(kOp, logits, dout, by_row ? target.shape() : Dims());
  const detail::Classes<T> classes(kOp, logits, detail::as_operand<T>(kOp, target, logits),
                                   ignore_index);
  T share = by_row ? unsqueeze(dout, classes.dim) : dout;
  share = detail::widened(kOp, detail::ComputeOps<T>::placed_like(kOp, logits, share));
  if (reduction == Reduction::mean) share = share / classes.count(kOp);
  const T terms = detail::ShiftedRows<T>(kOp, logits, classes.dim).probabilities();
  terms -= classes.marks(logits);
  terms *= share;
  return detail::summed_grad(kOp, logits, where_out(terms, classes.counted, terms, 0));
}

}  // namespace stridemesh
