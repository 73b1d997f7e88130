#pragma once

#include <vector>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/plan/traffic.h>

namespace stridemesh::detail {

/// A made-up job, seen by a rank that is in no mesh. Its tensors are metadata alone, and the moves
/// that ops ask for are tallied, not run.
class DryRun {
 public:
  DryRun(int ranks, int ranks_per_host);

  /// Its rank is -1.
  const Context& context() const { return context_; }
  /// One entry per move so far.
  const std::vector<Traffic>& moves() const;

 private:
  Context context_;
};

/// One rank of a made-up job, which can do all that needs no message.
Context detached_context(int rank, int ranks, int ranks_per_host);

}  // namespace stridemesh::detail
