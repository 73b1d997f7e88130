#pragma once

// Gradients of arithmetic on floats, for DenseTensor and DistTensor alike.
//
// NAME_grad(x, dout, args...) is the gradient of NAME(x, args...) when its result has the gradient
// `dout`; an op of two tensors gives a pair. A gradient is a new tensor with its input's shape,
// dtype and dist_attr, except that Partial axes are replicated. `dout` may have any layout.

#include <optional>
#include <utility>

#include <stridemesh/transform/compute/layers.h>
#include <stridemesh/transform/overlap_grads.h>

namespace stridemesh {
namespace detail {

/// `shape` is the result's.
template <TensorLike T>
void check_dout(std::string_view op, const T& x, const T& dout, const Dims& shape) {
  check_kind(op, x.dtype(), kFloats);
  check_kind(op, dout.dtype(), kFloats);
  check_grad_shape(op, shape, dout.shape());
  ComputeOps<T>::check_together(op, x, dout);
}

/// The checked dout of an op of one operand, moved once to where x is.
template <TensorLike T>
T checked_dout(std::string_view op, const T& x, const T& dout) {
  check_dout(op, x, dout, x.shape());
  return ComputeOps<T>::placed_like(op, x, dout);
}

/// The same for an op that broadcasts `a` and `b`.
template <TensorLike T>
T checked_dout(std::string_view op, const T& a, const T& dout, const T& b) {
  check_kind(op, b.dtype(), kFloats);
  ComputeOps<T>::check_together(op, dout, b);
  Dims shape = a.shape();
  if (!broadcast_with(shape, b.shape())) {
    fail<ValueError>(op, "the shapes ", a.shape(), " and ", b.shape(), " do not broadcast");
  }
  check_dout(op, a, dout, shape);
  if (a.shape() != shape && b.shape() != shape) return ComputeOps<T>::settled(op, dout);
  return ComputeOps<T>::placed_like(op, a.shape() == shape ? a : b, dout);
}

/// The gradient of x, from terms of a shape that x was broadcast to.
template <TensorLike T>
T summed_grad(std::string_view op, const T& x, T terms, bool is_new = true) {
  const int added = terms.ndim() - x.ndim();
  Dims dims;
  for (int d = 0; d < terms.ndim(); ++d) {
    if (d < added || terms.shape()[d] != x.shape()[d - added]) dims.push_back(d);
  }
  if (!dims.empty()) terms = ComputeOps<T>::reduce(op, terms, ReduceOp::sum, dims);
  for (int d = 0; d < added; ++d) terms = select(terms, 0, 0);
  return ComputeOps<T>::as_grad(op, x, terms, is_new || !dims.empty());
}

/// For an op of one operand. `chain(x, dout)` gets both in at least float32.
template <TensorLike T, class Chain>
T chained_grad(std::string_view op, const T& x, const T& dout, Chain chain) {
  const T incoming = checked_dout(op, x, dout);
  return summed_grad(op, x, chain(widened(op, x), widened(op, incoming)));
}

template <TensorLike T>
T kernel_grad(ElementOp kernel, const T& x, const T& dout) {
  const std::string_view op = info_of(kernel).name;
  const T incoming = checked_dout(op, x, dout);
  return summed_grad(op, x, apply_elementwise<T>({op, kernel}, nullptr, x, incoming));
}

/// The gradient of a sum that was divided by the count of its terms, or not.
template <TensorLike T>
T spread_grad(std::string_view op, const T& x, const T& dout, const Dims& dims, bool keepdim,
              bool averages) {
  const ReducedDims over(op, x.shape(), dims);
  Dims shape = reduced_shape(x.shape(), over.dims());
  for (int k = over.dims().ndim() - 1; k >= 0 && !keepdim; --k) {
    shape.erase(shape.begin() + over.dims()[k]);
  }
  check_dout(op, x, dout, shape);
  T share = dout;
  for (int k = 0; k < over.dims().ndim() && !keepdim; ++k) share = unsqueeze(share, over.dims()[k]);
  share = ComputeOps<T>::placed_like(op, x, share);
  if (averages) share = share / over.count();
  return summed_grad(op, x, expand(share, x.shape()), false);
}

}  // namespace detail

template <TensorLike T>
std::pair<T, T> add_grad(const T& a, const T& dout, const T& b) {
  constexpr std::string_view kOp = "add_grad";
  const T g = detail::checked_dout(kOp, a, dout, b);
  return {detail::summed_grad(kOp, a, g, false), detail::summed_grad(kOp, b, g, false)};
}

template <TensorLike T>
std::pair<T, T> sub_grad(const T& a, const T& dout, const T& b) {
  constexpr std::string_view kOp = "sub_grad";
  const T g = detail::checked_dout(kOp, a, dout, b);
  return {detail::summed_grad(kOp, a, g, false), neg_(detail::summed_grad(kOp, b, g, false))};
}

template <TensorLike T>
std::pair<T, T> mul_grad(const T& a, const T& dout, const T& b) {
  constexpr std::string_view kOp = "mul_grad";
  const T g = detail::checked_dout(kOp, a, dout, b);
  return {detail::summed_grad(kOp, a, g * b), detail::summed_grad(kOp, b, g * a)};
}

template <TensorLike T>
std::pair<T, T> div_grad(const T& a, const T& dout, const T& b) {
  constexpr std::string_view kOp = "div_grad";
  const T g = detail::checked_dout(kOp, a, dout, b);
  const T divisor = detail::widened(kOp, b);
  const T quotient = g / divisor;
  return {detail::summed_grad(kOp, a, quotient),
          detail::summed_grad(kOp, b, neg_(quotient * a / divisor))};
}

template <TensorLike T>
T neg_grad(const T& x, const T& dout) {
  constexpr std::string_view kOp = "neg_grad";
  return detail::summed_grad(kOp, x, -detail::checked_dout(kOp, x, dout));
}

template <TensorLike T>
T exp_grad(const T& x, const T& dout) {
  return detail::chained_grad("exp_grad", x, dout,
                              [](const T& v, const T& g) { return exp(v) * g; });
}

template <TensorLike T>
T log_grad(const T& x, const T& dout) {
  return detail::chained_grad("log_grad", x, dout, [](const T& v, const T& g) { return g / v; });
}

template <TensorLike T>
T sqrt_grad(const T& x, const T& dout) {
  return detail::chained_grad("sqrt_grad", x, dout,
                              [](const T& v, const T& g) { return mul_(rsqrt(v), 0.5) * g; });
}

template <TensorLike T>
T tanh_grad(const T& x, const T& dout) {
  return detail::chained_grad("tanh_grad", x, dout, [](const T& v, const T& g) {
    const T y = tanh(v);
    return (1 - y * y) * g;
  });
}

template <TensorLike T>
T sigmoid_grad(const T& x, const T& dout) {
  return detail::chained_grad("sigmoid_grad", x, dout, [](const T& v, const T& g) {
    const T y = sigmoid(v);
    return mul_(1 - y, y) * g;
  });
}

template <TensorLike T>
T relu_grad(const T& x, const T& dout) {
  return detail::kernel_grad(detail::ElementOp::relu_grad, x, dout);
}

template <TensorLike T>
T gelu_grad(const T& x, const T& dout) {
  return detail::kernel_grad(detail::ElementOp::gelu_grad, x, dout);
}

template <TensorLike T>
T silu_grad(const T& x, const T& dout) {
  return detail::kernel_grad(detail::ElementOp::silu_grad, x, dout);
}

template <TensorLike T>
T sum_grad(const T& x, const T& dout, const DimList& dims = {}, bool keepdim = false) {
  return detail::spread_grad("sum_grad", x, dout, dims, keepdim, false);
}

template <TensorLike T>
T mean_grad(const T& x, const T& dout, const DimList& dims = {}, bool keepdim = false) {
  return detail::spread_grad("mean_grad", x, dout, dims, keepdim, true);
}

template <TensorLike T>
std::pair<T, T> matmul_grad(const T& a, const T& dout, const T& b) {
  constexpr std::string_view kOp = "matmul_grad";
  const detail::Factors<T> factors(kOp, a, b);
  Dims shape = factors.shape;
  if (a.ndim() == 1) shape.erase(shape.end() - 2);
  if (b.ndim() == 1) shape.pop_back();
  detail::check_dout(kOp, a, dout, shape);
  T g = to(detail::ComputeOps<T>::settled(kOp, dout), a.dtype());
  if (b.ndim() == 1) g = unsqueeze(g, -1);
  if (a.ndim() == 1) g = unsqueeze(g, -2);

  const T da = detail::summed_grad(kOp, factors.left, matmul(g, transpose(factors.right, -1, -2)));
  T left = factors.left;
  // Against one matrix, the batch is more rows: one product, and no gradient for each batch entry.
  if (factors.right.ndim() == 2) {
    left = flatten(left, 0, -2);
    g = flatten(g, 0, -2);
  }
  const T db = detail::summed_grad(kOp, factors.right, matmul(transpose(left, -1, -2), g));
  return {a.ndim() == 1 ? select(da, 0, 0) : da, b.ndim() == 1 ? select(db, 1, 0) : db};
}

}  // namespace stridemesh
