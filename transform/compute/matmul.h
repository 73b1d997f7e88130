#pragma once

#include <stridemesh/transform/compute/compute_ops.h>

namespace stridemesh {
namespace detail {

/// The shape of the product, in which a vector counts as a matrix. Refuses shapes that do not fit.
Dims product_shape(std::string_view op, const Dims& a, const Dims& b);

/// The checked operands of a product, with a vector made a row of `a` or a column of `b`.
template <TensorLike T>
struct Factors {
  Dims shape;
  T left;
  T right;

  Factors(std::string_view op, const T& a, const T& b)
      : shape(product_shape(op, a.shape(), b.shape())),
        left(a.ndim() == 1 ? unsqueeze(a, 0) : a),
        right(b.ndim() == 1 ? unsqueeze(b, 1) : b) {
    ComputeOps<T>::check_together(op, a, b);
    if (a.dtype() != b.dtype()) {
      fail<TypeError>(op, "the operands must have one dtype, not ", a.dtype(), " and ", b.dtype());
    }
    check_kind(op, a.dtype(), kNumbers);
  }
};

/// `x` as a T. Beside a sharded `leader`, a DenseTensor is one that every rank has.
template <TensorLike T, TensorLike Given, TensorLike Leader>
T as_operand(std::string_view op, const Given& x, const Leader& leader) {
  if constexpr (std::same_as<Given, T>) {
    return x;
  } else {
    return ComputeOps<T>::beside(op, leader, x);
  }
}

}  // namespace detail

/// The matrix product of the last two dims; the others broadcast. A vector is a row on the left and
/// a column on the right. A transposed view is not copied. With the columns of `b` sharded nothing
/// moves; with the inner dim sharded the result is Partial.
template <TensorLike A, TensorLike B>
detail::TensorOf<A, B> matmul(const A& a, const B& b) {
  using T = detail::TensorOf<A, B>;
  constexpr std::string_view kOp = "matmul";
  const detail::Factors<T> factors(kOp, detail::as_operand<T>(kOp, a, b),
                                   detail::as_operand<T>(kOp, b, a));
  T product = detail::ComputeOps<T>::matmul(kOp, factors.left, factors.right, factors.shape);
  if (a.ndim() == 1) product = select(product, -2, 0);
  return b.ndim() == 1 ? select(product, -1, 0) : product;
}

}  // namespace stridemesh
