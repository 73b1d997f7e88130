#pragma once

// Gradients of the views that can reach an element twice. Their terms add up, in a fixed order,
// and narrow floats are summed in float32. view_grads.h has the conventions and the other views.

#include <optional>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh {

DenseTensor expand_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape);

DenseTensor unfold_grad(const DenseTensor& x, const DenseTensor& dout, std::int64_t dim,
                        std::int64_t size, std::int64_t step);

/// If x overlaps itself, one of the indices that share an element gets its whole gradient.
DenseTensor as_strided_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape,
                            const Dims& strides, std::optional<std::int64_t> offset = std::nullopt);

namespace detail {

void check_grad_shape(std::string_view op, const Dims& result, const Dims& dout);

}  // namespace detail
}  // namespace stridemesh
