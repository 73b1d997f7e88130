#include <algorithm>
#include <atomic>

#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/lockstep.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

std::string to_string(const DistTensor& x) {
  return detail::concat("DistTensor(", x.dtype(), ", ", x.dist_attr(), ")");
}

namespace detail {

DistTensor from_dense_shards(Distribution layout, const DenseTensor& shard, Device device,
                             MemoryLayout order) {
  const Geometry model = Geometry::dense(layout.shape, order);
  const ShardStrides strides = ShardStrides::dense(layout, order);
  const bool is_whole = std::all_of(layout.splits.begin(), layout.splits.end(),
                                    [](const Split& split) { return split.cuts.parts() == 1; });
  DistParts parts{DistAttr(std::move(layout)),
                  model,
                  strides,
                  shard,
                  device,
                  is_whole ? model.numel() * element_size(shard.dtype()) : -1};
  static std::atomic<std::uint64_t> bases{0};
  parts.base = ++bases;
  settle_shard(parts);
  return DistTensor(std::move(parts));
}

DistTensor allocate(std::string_view op, Distribution layout, DType dtype, Device device,
                    MemoryLayout order) {
  check_shape(op, layout.shape, element_size(dtype));
  if (!layout.partial.empty()) check_reducible(op, layout.reduce, dtype);
  const int position = layout.mesh.position();
  DenseTensor shard({}, dtype, {}, {});
  try {
    if (layout.is_present(position))
      shard = empty(layout.local_shape(position), dtype, device, order);
  } catch (...) {
    count_local_op(op, layout.mesh);  // If this rank alone skips the op, the next one will tell.
    throw;
  }
  return from_dense_shards(std::move(layout), shard, device, order);
}

void settle_shard(DistParts& parts) {
  const Distribution& layout = DistAccess::layout(parts);
  if (layout.is_present(layout.mesh.position())) {
    const MemoryLayout tag = parts.model.layout;
    if (parts.local.memory_layout() != tag) parts.local = retagged(parts.local, tag);
    return;
  }
  const Dims nothing = Dims::filled(layout.shape.ndim(), 0);
  const DenseTensor absent({}, parts.local.dtype(), nothing, nothing);
  parts.local = parts.local.is_read_only() ? absent.as_read_only() : absent;
}

DistTensor as_snapshot(DistTensor copy, const Geometry& model) {
  DistParts& parts = DistAccess::parts(copy);
  parts.local = parts.local.as_read_only();
  parts.model = model;
  parts.mirrored_bytes = -1;
  return copy;
}

void check_writable(std::string_view op, const DistTensor& target) {
  if (target.is_read_only()) {
    fail<ValueError>(op, "the target of shape ", target.shape(),
                     " is read-only: a write would not reach the tensor that it came from; call "
                     "clone() for a copy that can be written");
  }
  check_no_self_overlap(op, DistAccess::parts(target).model);
}

}  // namespace detail
}  // namespace stridemesh
