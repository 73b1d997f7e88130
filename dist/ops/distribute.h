#pragma once

// Between whole tensors, or shards that a program already has, and DistTensor.

#include <functional>
#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// Copies each rank's part of `whole` to the context's device. Without `src`, every rank passes the
/// same tensor, which they check if it is on the host, and no data moves. With it, only rank `src`
/// does, and all ranks of the context call.
DistTensor distribute(const DenseTensor& whole, const ProcessMesh& mesh,
                      const Placements& placements, std::optional<int> src = std::nullopt);

struct FromLocalOptions {
  /// Only the ranks of the mesh call. The others cannot learn the shape, and must not call.
  bool mesh_only = false;
};

/// Makes `shard` this rank's part of a tensor, with no copy. Shards may be ragged and strided; the
/// global shape is found from them. By default all ranks of the context call it, and those outside
/// the mesh pass any tensor.
DistTensor from_local(const DenseTensor& shard, const ProcessMesh& mesh,
                      const Placements& placements, const FromLocalOptions& options = {});

/// The same for any known layout. Only the ranks of its mesh communicate, and all of them throw if
/// a shard does not have its local_shape(). Where the tensor is absent, pass one with no elements.
///
/// A rank outside the mesh may call it too, to take part in later moves. It hears nothing, so its
/// `shard` gives it the dtype, the type of device and the memory layout.
DistTensor from_local(const DenseTensor& shard, const DistAttr& dist_attr);

/// A copy of the whole value on every rank of the mesh. Outside it, the result has no storage.
DenseTensor gather(const DistTensor& x);

/// The value of a tensor with one element, on every rank of the mesh. It communicates as gather().
std::optional<Scalar> item(const DistTensor& x);

namespace detail {
/// For a collective that takes a tensor of this rank's own. It takes part with none, so that the
/// others throw too.
[[noreturn]] void refuse_gradient(std::string_view op, const std::function<void()>& without_tensor);
}  // namespace detail

}  // namespace stridemesh
