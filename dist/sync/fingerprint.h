#pragma once

// Note [Fingerprints]
//
// Before an op sends anything, its ranks check for a mismatch: in log2(ranks) rounds of one small
// host message each, every rank learns whether all have the same fingerprint. The message has one
// size for all ops, and no data is sent until all have come, so ranks in different ops still
// understand each other. After a mismatch they tell each other what they asked for, and no message
// is left over.
//
// Each rank also brings a share, and the rounds add the shares up. The sum is 0 if the ranks mean
// the same tensors; see Note [Histories] in dist/tensor/history.h. An op that moves nothing mixes
// no data of different ranks, and needs no check.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/sync/rank_set.h>
#include <stridemesh/dist/sync/residue.h>

namespace stridemesh::detail {

class Supervisor;

/// Whether the ranks of an op mean the same tensors.
class OperandCheck {
 public:
  using AllGather = std::function<std::vector<std::string>(std::string_view)>;

  virtual ~OperandCheck() = default;
  /// If they do, the shares of all ranks add up to 0.
  virtual Residue share() const = 0;
  /// Otherwise all `ranks` call this, and get one text that says what differs. It is empty if they
  /// differ only as they may.
  virtual std::string explain(const AllGather& all_gather, const std::vector<int>& ranks) const = 0;
};

/// What an op works on.
struct OpDescription {
  std::uint64_t digest = 0;
  /// Text to follow the op's name, with a line for each tensor. It runs only after a mismatch.
  std::function<std::string()> describe = nullptr;
  std::shared_ptr<const OperandCheck> operands = nullptr;
};

class MismatchCheck {
 public:
  /// Takes the op's turn, on the thread that issues ops. This rank is in `rank_set`.
  MismatchCheck(std::string_view op, RankSet& rank_set, OpDescription description);

  /// Returns whether any rank `has_failed`. On a mismatch all throw CommError. With fingerprints
  /// off it does not communicate, and returns true.
  bool hold(Supervisor& comm, bool has_failed = false) const;

  const RankSet& rank_set() const { return rank_set_; }
  std::uint64_t turn() const { return turn_; }

 private:
  std::string other_requests(const OperandCheck::AllGather& all_gather) const;
  /// Throws, unless the operands differ only as they may.
  void report_mismatch(Supervisor& comm, bool is_same_op) const;

  std::string_view op_;
  const RankSet& rank_set_;
  std::uint64_t turn_;
  OpDescription description_;
  std::uint64_t digest_;
};

}  // namespace stridemesh::detail
