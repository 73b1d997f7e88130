#pragma once

#include <stridemesh/transform/dispatch.h>

namespace stridemesh {
namespace detail {
extern const OpDef& kMatmulOp;

/// The product of matrices with equal batch dims, in the accumulator's dtype.
DenseTensor wide_product(const DenseTensor& a, const DenseTensor& b);
}  // namespace detail

/// The matrix product of the last two dims. The other dims broadcast. A vector is a row on the left
/// and a column on the right. A transposed view is not copied.
/// @return A new tensor. With the inner dim sharded it is Partial, except in float16 and bfloat16.
/// @communicates Nothing moves if rows, columns and batch dims are sharded on different mesh axes.
///     An operand is all-gathered when that costs less than all-reducing the result.
/// @throws ValueError if the shapes do not fit.
/// @throws TypeError if the dtypes differ.
///
/// @code
/// const sm::DistTensor y = sm::matmul(x, sm::ones({6, 2}));
/// assert(y.local().shape() == sm::Dims({2, 2}) && sm::item(y[{0, 0}])->to<float>() == 15);
/// @endcode
template <TensorLike A, TensorLike B>
detail::TensorOf<A, B> matmul(const A& a, const B& b) {
  return detail::run_op(detail::kMatmulOp, a, b);
}

}  // namespace stridemesh
