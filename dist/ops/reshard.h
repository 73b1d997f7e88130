#pragma once

// Moves between layouts. Each communicates, among the ranks of the two meshes: without Partial a
// rank receives exactly the elements that it lacks. docs/reshard.md has the rest.

#include <optional>

#include <stridemesh/dist/execute/copy_handle.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// A new tensor with x's value under `placements`, on `mesh` or else on x's own.
DistTensor reshard(const DistTensor& x, const Placements& placements,
                   const std::optional<ProcessMesh>& mesh = std::nullopt);

/// Writes x into `out`, which has the same shape and any layout, mesh and dtype. Returns `out`.
DistTensor reshard_into(const DistTensor& out, const DistTensor& x);

/// A new tensor with default shard boundaries on the dims that x is sharded on. A tensor that
/// select() left on some ranks is replicated to the others.
DistTensor rebalance(const DistTensor& x);

/// A reshard in flight. An op that writes its source first waits for it.
class [[nodiscard]] ReshardHandle {
 public:
  ReshardHandle(DistTensor result, CopyHandle copy)
      : result_(std::move(result)), copy_(std::move(copy)) {}

  /// CopyHandle::wait(), and then the result.
  DistTensor wait() {
    copy_.wait();
    return result_;
  }

 private:
  DistTensor result_;
  CopyHandle copy_;
};

/// reshard() beside the caller's own work. Later ops that communicate run after it.
ReshardHandle reshard_async(const DistTensor& x, const Placements& placements,
                            const std::optional<ProcessMesh>& mesh = std::nullopt);

namespace detail {
/// A new tensor with x's value, device and memory layout.
DistTensor moved_to(std::string_view op, const DistTensor& x, const Distribution& layout,
                    DType dtype);
/// moved_to() for a tensor that is only read: it is not copied if it is there already.
DistTensor aligned(std::string_view op, const DistTensor& x, const Distribution& layout,
                   DType dtype);
}  // namespace detail

}  // namespace stridemesh
