#pragma once

/// @file
/// The gradients of the views that can reach an element twice. Their terms add up in a fixed order,
/// and narrow floats are summed in float32.

#include <optional>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh {

/// Sums `dout` over the repeats of each element.
DenseTensor expand_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape);

/// Sums `dout` over the windows that hold each element.
DenseTensor unfold_grad(const DenseTensor& x, const DenseTensor& dout, std::int64_t dim,
                        std::int64_t size, std::int64_t step);

/// Sums `dout` over the indices that name each element. If `x` overlaps itself, one of its indices
/// that share an element gets the whole gradient.
DenseTensor as_strided_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape,
                            const Dims& strides, std::optional<std::int64_t> offset = std::nullopt);

namespace detail {

void check_grad_shape(std::string_view op, const Dims& result, const Dims& dout);

}  // namespace detail
}  // namespace stridemesh
