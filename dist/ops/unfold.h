#pragma once

#include <stridemesh/dist/plan/move_spec.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

/// What each rank needs for its windows of x: a window belongs to the owner of its first element.
Holdings window_holdings(const Distribution& of_x, const Windows& windows);

/// The layout of the unfolded tensor.
Distribution unfolded_layout(const Holdings& holdings);

/// This rank's uninitialised buffer for `holdings`. It has no storage where the rank is absent.
DenseTensor window_buffer(const Holdings& holdings, DType dtype, Device device);

}  // namespace stridemesh::detail
