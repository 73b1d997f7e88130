#pragma once

#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dist/plan/collective.h>
#include <stridemesh/dist/plan/router.h>

namespace stridemesh::detail {

/// A move that one standard collective on contiguous shards can do.
struct CollectivePattern {
  Collective kind;
  Axes axes;     ///< Ranks that differ only on these take part together.
  int root = 0;  ///< For a broadcast, the sender's index on the axes.

  /// The ranks that take part with the one at `position`, as CollectiveCall wants them.
  std::vector<int> ranks_with(const ProcessMesh& mesh, int position) const;
};

std::optional<CollectivePattern> recognise_collective(const MoveSpec& spec, const Router& router);

/// "all-gather" and so on.
std::string collective_name(Collective kind);

}  // namespace stridemesh::detail
