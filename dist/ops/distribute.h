#pragma once

// Between whole tensors, or shards that a program already has, and DistTensor.

#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// Copies each rank's part of `whole` to the context's device. Without `src`, every rank passes the
/// same tensor, which they check if it is on the host, and no data moves. With it, only rank `src`
/// does, and all ranks of the context call.
DistTensor distribute(const DenseTensor& whole, const ProcessMesh& mesh,
                      const Placements& placements, std::optional<int> src = std::nullopt);

/// Makes `shard` this rank's part of a tensor, with no copy. Shards may be ragged and strided; the
/// global shape is found from them. All ranks of the context call it, and those outside the mesh
/// pass any tensor.
DistTensor from_local(const DenseTensor& shard, const ProcessMesh& mesh,
                      const Placements& placements);

/// A copy of the whole value on every rank of the mesh. Outside it, the result has no storage.
DenseTensor gather(const DistTensor& x);

/// The value of a tensor with one element, on every rank of the mesh. It communicates as gather().
std::optional<Scalar> item(const DistTensor& x);

}  // namespace stridemesh
