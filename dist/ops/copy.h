#pragma once

/// @file
/// Copies and writes on a DistTensor. A target keeps its layout, and the source moves to it. A
/// write throws ValueError if its target is read-only, overlaps itself, or is a leaf outside
/// no_grad().

#include <vector>

#include <stridemesh/dist/execute/copy_handle.h>
#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

/// Writes `source` into `target`, from any layout and mesh to any other. If the two overlap, the
/// source is read first.
/// @param source It is broadcast and cast to fit the target.
/// @return The target.
/// @communicates The target's ranks receive the elements that they lack.
/// @throws ValueError if the source does not broadcast to the target's shape.
///
/// @code
/// sm::copy_(x, sm::flip(x, {0}));
/// assert(sm::item(x[{0, 0}])->to<float>() == 18);
/// @endcode
DistTensor copy_(const DistTensor& target, const DistTensor& source);

/// The same from an unsharded tensor that every rank of the mesh has. It does not communicate.
DistTensor copy_(const DistTensor& target, const DenseTensor& source);

/// copy_() for each pair. Every source is read as it was before any target is written. Where
/// targets overlap, the later pair wins.
/// @communicates The pairs share their messages. The ranks of all the meshes give the same two
///     lists.
/// @throws ValueError if the lists differ in length, or a pair does not suit copy_().
void copy_many_(const std::vector<DistTensor>& targets, const std::vector<DistTensor>& sources);

/// Starts copy_many_() in the background. Later ops that communicate run after it.
/// @code
/// const sm::DistTensor columns = sm::empty({4, 6}, mesh, {sm::Shard(1)});
/// sm::CopyHandle copies = sm::copy_many_async_({columns}, {x});
/// copies.wait();
/// @endcode
CopyHandle copy_many_async_(const std::vector<DistTensor>& targets,
                            const std::vector<DistTensor>& sources);

/// Sets every element to `value`, and returns the target. It does not communicate.
/// @throws ValueError if `value` is outside an integer dtype's range.
DistTensor fill_(const DistTensor& target, const Scalar& value);

/// A writable copy in the same layout. It does not communicate.
DistTensor clone(const DistTensor& x);

/// A tensor whose shards each fill one block of memory, in the order `layout`. It does not
/// communicate.
/// @aliases It returns `x` itself if `x.is_contiguous(layout)`.
DistTensor contiguous(const DistTensor& x, MemoryLayout layout = MemoryLayout::nchw);

/// Casts to `dtype`.
/// @aliases It returns `x` itself if the dtype is the same.
/// @communicates A cast first reduces Partial axes, which become Replicate.
DistTensor to(const DistTensor& x, DType dtype);

/// Copies the shards to the context's device if that is of this type, or else to the first such
/// device. It takes a type because each rank's index differs. It does not communicate.
/// @aliases It returns `x` itself if that is on this type of device.
DistTensor to(const DistTensor& x, DeviceType type);

namespace detail {
/// A tensor that is `unsharded` on every rank of `mesh`, with no copy.
DistTensor replicated(const DenseTensor& unsharded, const ProcessMesh& mesh);
/// This rank's part of fill_(), for an element of x's dtype.
void fill_shard(const DistTensor& x, const Scalar& element);
}  // namespace detail

}  // namespace stridemesh
