#pragma once

// Copies and writes on DistTensor. A target keeps its layout; the source moves to it.

#include <vector>

#include <stridemesh/dist/execute/copy_handle.h>
#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

/// Writes `source` into `target`, with broadcasting and a cast, from any layout and mesh to any
/// other. If they overlap, the source is read first. Communicates what the target's ranks lack.
DistTensor copy_(const DistTensor& target, const DistTensor& source);

/// The same from a whole tensor that every rank of the mesh has. It does not communicate.
DistTensor copy_(const DistTensor& target, const DenseTensor& source);

/// copy_ for each pair, in shared rounds. The ranks of all the meshes give the same two lists.
/// Every source is read as it was before any target is written. Where targets overlap, the later
/// pair wins.
void copy_many_(const std::vector<DistTensor>& targets, const std::vector<DistTensor>& sources);

/// copy_many_ beside the caller's own work. Later ops that communicate run after it.
CopyHandle copy_many_async_(const std::vector<DistTensor>& targets,
                            const std::vector<DistTensor>& sources);

/// Sets every element. It does not communicate.
DistTensor fill_(const DistTensor& target, const Scalar& value);

/// A writable copy with the same dist_attr. It does not communicate.
DistTensor clone(const DistTensor& x);

/// x itself if its shards are blocks in that order, else a copy. It does not communicate.
DistTensor contiguous(const DistTensor& x, MemoryLayout layout = MemoryLayout::nchw);

/// x itself if nothing changes, else a copy. A cast first reduces Partial axes, to Replicate.
DistTensor to(const DistTensor& x, DType dtype);

/// x itself if it is on that type of device, else a copy on the context's device of that type, or
/// on the first one. It takes a type because each rank's index differs.
DistTensor to(const DistTensor& x, DeviceType type);

namespace detail {
/// A tensor that is `unsharded` on every rank of `mesh`, with no copy.
DistTensor replicated(const DenseTensor& unsharded, const ProcessMesh& mesh);
/// This rank's part of fill_(), for an element of x's dtype.
void fill_shard(const DistTensor& x, const Scalar& element);
}  // namespace detail

}  // namespace stridemesh
