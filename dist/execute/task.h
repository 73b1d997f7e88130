#pragma once

#include <memory>
#include <span>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/plan/plan.h>

namespace stridemesh::detail {

/// One rank's plan for a move, bound to its two shards. It says how ranges of a piece get between
/// the shards and flat buffers in wire order; when that happens is up to the rounds.
struct Task {
  std::shared_ptr<const Plan> plan;
  DenseTensor source;  ///< Either has no storage where it is absent.
  DenseTensor target;
  Device wire_device;
  ReduceOp reduce;
  bool accumulates;
  bool transposes;  ///< Equal on all ranks.

  DType wire_dtype(Phase phase) const {
    return detail::wire_dtype(phase, plan->reduces(), source.dtype(), target.dtype());
  }

  /// The range's place in a shard, if a message of `phase` can use it as it is.
  std::byte* send_in_place(Phase phase, int piece, Range range) const;
  std::byte* receive_in_place(Phase phase, int piece, Range range) const;

  void pack(Phase phase, int piece, Range range, const DenseTensor& buffer) const;
  void unpack(int piece, Range range, const DenseTensor& buffer) const;
  void keep(int piece, Range range) const;

  /// Folds `partial_values` into the target, in order. One with no storage stands for this rank's
  /// own. Returns the bytes of scratch memory that it took: about `scratch_limit` at most.
  std::int64_t fold(int piece, Range range, std::span<const DenseTensor> partial_values,
                    std::int64_t scratch_limit) const;
};

}  // namespace stridemesh::detail
