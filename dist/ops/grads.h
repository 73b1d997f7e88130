#pragma once

/// @file
/// The gradients of sharded views whose terms add up across ranks.

#include <optional>

#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/ops/view_grads.h>

namespace stridemesh {

/// expand_grad(), unfold_grad() and as_strided_grad() are as for a DenseTensor.
/// @communicates `dout` moves to where the elements of `x` are. No rank holds more of the gradient
///     than it holds of `x`.
DistTensor expand_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape);

DistTensor unfold_grad(const DistTensor& x, const DistTensor& dout, std::int64_t dim,
                       std::int64_t size, std::int64_t step);

DistTensor as_strided_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape,
                           const Dims& strides, std::optional<std::int64_t> offset = std::nullopt);

}  // namespace stridemesh
