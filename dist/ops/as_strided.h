#pragma once

#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

/// as_strided_grad() where the ranks do not each hold all of x's storage.
DistTensor sharded_as_strided_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape,
                                   const Dims& strides, std::optional<std::int64_t> offset);

}  // namespace stridemesh::detail
