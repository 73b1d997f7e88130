#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// What a rank learns from notes: which peers have failed and why, and which reached a check.
/// No note is sent until a wait is about to run out or has failed.
class FailureNotices {
 public:
  struct Failure {
    std::uint64_t delivered;  ///< How many messages to this rank the peer saw through to the end.
    std::string cause;
  };

  explicit FailureNotices(Communicator& back_end) : back_end_(back_end) {}

  /// Takes the notes that have arrived, and tells those who ask where this rank is waiting.
  void read(std::string_view op, std::uint64_t mismatch_check);

  void report_failure(int peer, const Failure& failure);
  const std::map<int, Failure>& failures() const { return failures_; }

  /// Asks `ranks` where they are. Only one that is waiting will answer.
  void poll_ranks(std::uint64_t mismatch_check, std::span<const int> ranks);
  /// Those of the last poll that are not known to be at the check. Empty if there was none.
  std::vector<int> absent_from(std::uint64_t mismatch_check) const;
  /// Such as "; rank 3 is waiting in gather", for those that answered from another op.
  std::string whereabouts(std::uint64_t mismatch_check) const;

 private:
  Communicator& back_end_;
  std::map<int, Failure> failures_;
  std::uint64_t called_for_ = 0;
  std::map<int, std::string> absent_;  // With the op in which each waits, if it has said.
};

}  // namespace stridemesh::detail
