#pragma once

// The inside of a DistTensor, for the ops that build one.

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

struct DistAccess {
  static DistParts& parts(DistTensor& x) { return x.parts_; }
  static const DistParts& parts(const DistTensor& x) { return x.parts_; }
  static Distribution& layout(DistParts& parts) { return parts.attr.formula_; }
  static const Distribution& layout(const DistAttr& attr) { return attr.formula_; }
  static const Distribution& layout(const DistTensor& x) { return x.parts_.attr.formula_; }
  static const ShardStrides& strides(const DistTensor& x) { return x.parts_.strides; }
  static bool shards_are_contiguous(const DistTensor& x) {
    return strides(x).is_contiguous(x.shape(), MemoryLayout::nchw);
  }
};

/// A tensor whose shards are each one block in `order`. `shard` is ignored where it is absent.
DistTensor from_dense_shards(const Distribution& layout, const DenseTensor& shard, Device device,
                             MemoryLayout order = MemoryLayout::nchw);

/// A new, uninitialised tensor.
DistTensor allocate(std::string_view op, const Distribution& layout, DType dtype, Device device,
                    MemoryLayout order = MemoryLayout::nchw);

/// allocate() with the layout, device and memory layout of x, which spares working out its shard.
DistTensor allocate_like(std::string_view op, const DistTensor& x, DType dtype);

/// Brings the shard in line with the metadata: it takes the memory-layout tag, or loses its storage
/// if the layout does not give it to this rank.
void settle_shard(DistParts& parts);

/// For a `result` whose shards have the rows of x's.
void share_shard_lod(DistTensor& result, const DistTensor& x);

/// Makes check_readable() refuse a tensor of which autograd has kept only the metadata.
SnapshotBase unsaved_elements();

/// Marks a copy that stands in for the view `model` of `base`.
DistTensor as_snapshot(DistTensor copy, const DistTensor& base, const Geometry& model);

/// Refuses a snapshot whose base has been written since. local() does so too, but only an op can
/// name itself, and refuse on the ranks that have no shard.
inline void check_readable(std::string_view op, const DistTensor& x) {
  const DistParts& parts = DistAccess::parts(x);
  if (parts.snapshot_of.history) check_base_unchanged(op, parts);
}

/// Refuses a target that is read-only or overlaps itself, on all ranks alike.
void check_writable(std::string_view op, const DistTensor& target);

}  // namespace stridemesh::detail
