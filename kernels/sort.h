#pragma once

#include <cstdint>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// The int64 places that sort each row of x, a contiguous host tensor of float64 or int64. The sort
/// is stable, and NaN is the largest value. Only the first `count` places of a row are in order.
DenseTensor sorting_order_on_cpu(const DenseTensor& x, bool descending, std::int64_t count);

}  // namespace stridemesh::detail
