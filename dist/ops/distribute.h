#pragma once

/// @file
/// Between a DistTensor and unsharded tensors, or shards that the program already has.

#include <functional>
#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// Shards a tensor. Each rank copies its part of `whole` to the context's device.
/// @param whole Without `src`, every rank passes the same values.
/// @param src The only rank whose `whole` is read. All ranks of the context must then call.
/// @communicates With `src`, that rank sends the shards. Otherwise the ranks only compare metadata,
///     and a checksum of a tensor that is on the host.
/// @throws ValueError if the placements do not fit, or `src` is not in the job.
///
/// @code
/// const sm::DistTensor y = sm::distribute(sm::arange(8), mesh, {sm::Shard(0)});
/// assert(sm::item(y.local()[0]).to<int>() == 4 * ctx.rank());
/// @endcode
DistTensor distribute(const DenseTensor& whole, const ProcessMesh& mesh,
                      const Placements& placements, std::optional<int> src = std::nullopt);

/// The options of from_local().
struct FromLocalOptions {
  /// Only the ranks of the mesh call. The others cannot learn the shape, and must not call.
  bool mesh_only = false;
};

/// Joins the ranks' shards into one tensor, whose global shape is found from them.
/// @param shard This rank's part, with any strides. Sizes may differ along sharded dims. A rank
///     outside the mesh passes any tensor.
/// @aliases The result shares the memory of `shard`, except under `Partial("avg")`.
/// @communicates Only metadata. By default all ranks of the context call it.
/// @throws ValueError on every rank, if the shards' shapes do not fit together.
/// @throws NoGradientError if a shard requires a gradient. Make the result the leaf instead.
///
/// @code
/// const sm::DistTensor y = sm::from_local(sm::ones({ctx.rank() + 1, 2}), mesh, {sm::Shard(0)});
/// assert(y.shape() == sm::Dims({3, 2}));
/// @endcode
DistTensor from_local(const DenseTensor& shard, const ProcessMesh& mesh,
                      const Placements& placements, const FromLocalOptions& options = {});

/// The same for any known layout.
/// @param shard It has the layout's DistAttr::local_shape(), or no elements where the tensor is
///     absent. A rank outside the mesh may call too, to take part in later moves. Its `shard` then
///     gives it the dtype, the type of device and the memory layout.
/// @communicates Only metadata, and only among the ranks of the mesh.
DistTensor from_local(const DenseTensor& shard, const DistAttr& dist_attr);

/// Collects the unsharded tensor on every rank of the mesh.
/// @return A copy. Outside the mesh it has no storage.
/// @communicates Each rank receives the elements that it lacks, and partial values are reduced.
///
/// @code
/// assert(sm::to_vector<float>(sm::gather(x)).back() == 23);
/// @endcode
DenseTensor gather(const DistTensor& x);

/// The value of a tensor with one element, or nothing on a rank outside the mesh.
/// @communicates As gather(), so every rank of the mesh must call it.
/// @throws ValueError unless `x` has one element.
std::optional<Scalar> item(const DistTensor& x);

namespace detail {
/// For a collective that takes a tensor of this rank's own. It takes part with none, so that the
/// others throw too.
[[noreturn]] void refuse_gradient(std::string_view op, const std::function<void()>& without_tensor);
}  // namespace detail

}  // namespace stridemesh
