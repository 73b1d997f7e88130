#pragma once

/// @file
/// Moves between layouts. All ranks of the source's mesh and of the result's mesh call them.

#include <optional>

#include <stridemesh/dist/execute/copy_handle.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// Copies a tensor or a view into another layout.
/// @param placements One for each axis of the result's mesh.
/// @param mesh Any mesh of the same context. By default it is that of `x`.
/// @return A new tensor, even if the layout is the same.
/// @communicates Each rank receives exactly the elements that it lacks. Partial values are reduced,
///     unless their axis stays Partial.
/// @throws ValueError if the placements do not fit the mesh or the shape.
///
/// @code
/// const sm::DistTensor columns = sm::reshard(x, {sm::Shard(1)});
/// assert(columns.local().shape() == sm::Dims({4, 3}));
/// @endcode
DistTensor reshard(const DistTensor& x, const Placements& placements,
                   const std::optional<ProcessMesh>& mesh = std::nullopt);

/// reshard() into a given tensor or view.
/// @param out It has the shape of `x`, and any layout, mesh and dtype.
/// @return `out`.
/// @throws ValueError if the shapes differ, or `out` cannot be written.
DistTensor reshard_into(const DistTensor& out, const DistTensor& x);

/// Evens out the shards that a view has left lopsided. It communicates as reshard() does.
/// @return A new tensor with default shard boundaries on the dims that `x` is sharded on. A tensor
///     that select() left on some ranks is replicated to the others.
///
/// @code
/// assert(sm::rebalance(x[sm::Slice(0, 2)]).local().size(0) == 1);
/// @endcode
DistTensor rebalance(const DistTensor& x);

/// A reshard in flight. An op that writes its source first waits for it.
class [[nodiscard]] ReshardHandle {
 public:
  /// @private
  ReshardHandle(DistTensor result, CopyHandle copy)
      : result_(std::move(result)), copy_(std::move(copy)) {}

  /// Waits as CopyHandle::wait() does, and returns the new tensor.
  DistTensor wait() {
    copy_.wait();
    return result_;
  }

 private:
  DistTensor result_;
  CopyHandle copy_;
};

/// Starts reshard() in the background. Later ops that communicate run after it.
/// @code
/// sm::ReshardHandle moving = sm::reshard_async(x, {sm::Replicate()});
/// const sm::DistTensor squares = x * x;  // Reading the source does not wait.
/// assert(moving.wait().local().shape() == squares.shape());
/// @endcode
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
