#pragma once

// Note [Fingerprints]
//
// Before an op sends anything, its ranks meet: in log2(ranks) rounds of one small host message
// each, every rank learns whether all have the same fingerprint. The message has one size for all
// ops, and no data is sent until all have come, so ranks in different ops still understand each
// other. After a mismatch they tell each other what they asked for, and no message is left over.
//
// An op that moves nothing holds no meeting. So a rank whose layout is off may run an op alone for
// which the others wait, and then reach the same op in its next step. To catch that, a fingerprint
// counts the local ops of its own name since the last meeting. Other names are left out, so that
// one rank may, say, print a replicated value by itself.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include <stridemesh/dist/comm/roster.h>

namespace stridemesh::detail {

class Supervisor;

/// What an op works on.
struct Subject {
  std::uint64_t digest = 0;
  /// Text to follow the op's name, with a line for each tensor. It runs only after a mismatch.
  std::function<std::string()> describe = nullptr;
};

class Meeting {
 public:
  /// Takes the op's turn, on the thread that issues ops. This rank is on the roster.
  Meeting(std::string_view op, Roster& roster, Subject subject);

  /// Returns whether any rank `has_failed`. On a mismatch all throw CommError. With fingerprints
  /// off it does not communicate, and returns true.
  bool hold(Supervisor& comm, bool has_failed = false) const;

 private:
  std::string request() const;
  [[noreturn]] void report_mismatch(Supervisor& comm) const;

  std::string_view op_;
  const Roster& roster_;
  Roster::Turn turn_;
  Subject subject_;
  std::uint64_t digest_;
};

}  // namespace stridemesh::detail
