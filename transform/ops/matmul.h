#pragma once

#include <stridemesh/transform/dispatch.h>

namespace stridemesh {
namespace detail {
extern const OpDef& kMatmulOp;

/// The product of matrices with equal batch dims, in the accumulator's dtype.
DenseTensor wide_product(const DenseTensor& a, const DenseTensor& b);
}  // namespace detail

/// The matrix product of the last two dims; the others broadcast. A vector is a row on the left and
/// a column on the right. A transposed view is not copied. With the columns of `b` sharded nothing
/// moves; with the inner dim sharded the result is Partial.
template <TensorLike A, TensorLike B>
detail::TensorOf<A, B> matmul(const A& a, const B& b) {
  return detail::run_op(detail::kMatmulOp, a, b);
}

}  // namespace stridemesh
