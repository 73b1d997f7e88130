#pragma once

// Gradients on DistTensor. transform/ops/view_grads.h defines most of them for both tensor types;
// here are the ones whose terms add up across ranks. Each moves dout to where x's elements are, and
// no rank holds more of the gradient than it holds of x.

#include <optional>

#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/ops/view_grads.h>

namespace stridemesh {

DistTensor expand_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape);

DistTensor unfold_grad(const DistTensor& x, const DistTensor& dout, std::int64_t dim,
                       std::int64_t size, std::int64_t step);

DistTensor as_strided_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape,
                           const Dims& strides, std::optional<std::int64_t> offset = std::nullopt);

}  // namespace stridemesh
