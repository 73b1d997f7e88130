#pragma once

// Moves between layouts. Each communicates, among the ranks of the two meshes: without Partial a
// rank receives exactly the elements that it lacks. docs/reshard.md has the rest.

#include <functional>
#include <optional>

#include <stridemesh/dist/dist_tensor.h>

namespace stridemesh {

/// A new tensor with x's value under `placements`, on `mesh` or else on x's own.
DistTensor reshard(const DistTensor& x, const Placements& placements,
                   const std::optional<ProcessMesh>& mesh = std::nullopt);

/// Writes x into `out`, which has the same shape and any layout, mesh and dtype. Returns `out`.
DistTensor reshard(const DistTensor& x, const DistTensor& out);

/// A new tensor with the default cuts on the dims that x is sharded on. A tensor that select()
/// left on some ranks is replicated to the others.
DistTensor rebalance(const DistTensor& x);

/// A reshard in flight. Until wait() returns, the source must not be written and a given output
/// must not be touched. Its destructor waits, but only wait() reports an error.
class [[nodiscard]] ReshardHandle {
 public:
  ReshardHandle(DistTensor result, std::function<void()> finish)
      : result_(std::move(result)), finish_(std::move(finish)) {}
  ReshardHandle(ReshardHandle&& other) noexcept;
  ReshardHandle& operator=(ReshardHandle&& other) noexcept;
  ~ReshardHandle();

  /// The result. On a GPU it orders the current stream behind the move and does not wait for it.
  DistTensor wait();

 private:
  DistTensor result_;
  std::function<void()> finish_;
};

/// reshard() beside the caller's own work. Later ops that communicate run after it.
ReshardHandle reshard_async(const DistTensor& x, const Placements& placements,
                            const std::optional<ProcessMesh>& mesh = std::nullopt);
ReshardHandle reshard_async(const DistTensor& x, const DistTensor& out);

namespace detail {
/// A new tensor with x's value, device and memory layout.
DistTensor moved_to(std::string_view op, const DistTensor& x, Distribution layout, DType dtype);
}  // namespace detail

}  // namespace stridemesh
