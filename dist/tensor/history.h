#pragma once

// Note [Histories]
//
// Layouts cannot tell two tensors of one shape apart, nor `x * 1` from `x * 2`. So a tensor and its
// views share a History: a hash of the op that made them, its numbers and host arrays, the hashes
// of its operands, and every write since. A view adds the geometry that it would have on one rank,
// so view ops record nothing. Ranks compare hashes before they mix their data (history_check.h),
// and only within the tensor's mesh, since other ranks may have skipped its ops.
//
// A write that leaves some rank of the mesh without an element need not be made there, so it cannot
// change the hash. Each rank adds hash(write) * weight to a *balance* instead. The weight is the
// number of elements that it wrote, less the total of all ranks on the first holder of the first
// element. So the balances of a mesh add up to 0 if all holders made the same write, or none did. A
// result takes a multiple of each operand's balance, which keeps that true.
//
// A balance cannot show a write that only ranks without an element have made. So each rank also
// counts the partial writes that it ran, by their first holder, who must have run at least as many.
//
// An op that has just met its ranks has checked its operands. Its result gets a fresh hash from the
// op's number, which is known on ranks that never saw the operands too.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <boost/container/flat_map.hpp>

#include <stridemesh/dist/sync/residue.h>
#include <stridemesh/dist/sync/step_log.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

class RankSet;

/// By the rank of the first holder. It is null if there are none, and never changes.
using WriteCounts = std::shared_ptr<const boost::container::flat_map<int, std::int64_t>>;

struct HistoryHashes {
  Step last;
  Residue balance;
  WriteCounts partial_writes;
  Step last_partial_write;   ///< Of those in the balance.
  std::int64_t bytes = -1;   ///< Of the whole tensor, if it is known.
  std::uint64_t writes = 0;  ///< By the ops on DistTensor that this rank ran, with a shard or not.
};

/// What the views of one tensor share on every rank, with a shard or not.
struct History : HistoryHashes {
  // Not defaulted, or make_shared() would zero it first, with an instruction that is slow to start.
  History() {}  // NOLINT(modernize-use-equals-default)

  StorageGradSlot grad;
};

/// A tensor's history without the tensor.
struct HistoryRef {
  HistoryRef() = default;
  explicit HistoryRef(const DistTensor& x);

  std::shared_ptr<History> history;
  std::uint64_t view = 0;
  std::int64_t bytes = 0;
};

/// Whether this rank keeps histories on `mesh`: it has peers there, and fingerprints are on.
bool keeps_histories(const ProcessMesh& mesh);

/// Tells the views of one tensor apart.
std::uint64_t view_hash(const DistTensor& x);

/// Hashes an op and what it read, and then records that in the tensors that it wrote.
class Origin {
 public:
  /// `mesh` is that of the tensors written, and outlives this.
  Origin(std::string_view op, const ProcessMesh& mesh);

  Origin& add(const DistTensor& x);
  Origin& add(const HistoryRef& x, const ProcessMesh& mesh);
  Origin& add(const Scalar& number);
  /// Hashes the elements, unless they are on a device: that would wait for it.
  Origin& add(const DenseTensor& array);
  /// For an argument that errors do not show.
  Origin& add_hash(std::uint64_t hash);
  /// The op has just checked with the ranks of `rank_set`, which include the mesh's.
  Origin& add_turn(const RankSet& rank_set, std::uint64_t turn);

  /// For a tensor that every rank of the mesh has made.
  void record_result(const DistTensor& result) const;
  /// For a write through any view. A target that was also read is among the operands.
  void record_write(const DistTensor& target) const;
  /// `by_all` says that no rank of the mesh may have skipped the write.
  void record_write(const HistoryRef& target, const Distribution& layout, std::int64_t own_elements,
                    bool by_all) const;

 private:
  void add_operand(const History& history, std::uint64_t view, const ProcessMesh& mesh);
  void record(History& history, std::uint64_t hash, Residue balance) const;
  void write(History& history, std::uint64_t view, std::int64_t bytes, const Distribution& layout,
             std::int64_t own_elements, bool by_all) const;

  const ProcessMesh& mesh_;
  bool is_kept_;
  Step step_;
  Residue balance_;
  WriteCounts partial_writes_;
  const Step* partial_write_ = nullptr;
};

/// Returns `result`, a new tensor that `op` computed from the tensors and numbers `inputs`.
template <class... Inputs>
DistTensor recorded(std::string_view op, DistTensor result, const Inputs&... inputs) {
  Origin origin(op, result.mesh());
  (origin.add(inputs), ...);
  origin.record_result(result);
  return result;
}

/// After `op` has written the tensors and numbers `inputs` into `target`.
template <class... Inputs>
void record_write(std::string_view op, const DistTensor& target, const Inputs&... inputs) {
  Origin origin(op, target.mesh());
  (origin.add(inputs), ...);
  origin.record_write(target);
}

/// For values from outside, such as a file's, in an op that has met `ranks`; empty means all. Where
/// the op fills several tensors, `name` tells them apart.
void record_collective(std::string_view op, const DistTensor& target, std::string_view name = {},
                       std::span<const int> ranks = {});

/// This rank failed to write `target`. It then differs from the ranks that did not fail alike.
void record_failure(std::string_view op, const DistTensor& target, std::string_view cause);

}  // namespace stridemesh::detail
