#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <stridemesh/dist/layout/index_set.h>

namespace stridemesh::detail {

/// `count` runs of `length` indices of one dim, evenly spaced in both of two shards.
struct Runs {
  std::array<std::int64_t, 2> start;  ///< Places in each shard, not global indices.
  std::array<std::int64_t, 2> step;
  std::int64_t length;
  std::int64_t count;
};

/// The indices that two sets share, each once, in few Runs. Sets that repeat are walked over one
/// common period only. Without `may_repeat` every count is 1.
std::vector<Runs> common_runs(const IndexSet& a, const IndexSet& b, bool may_repeat);

std::int64_t count_common(const IndexSet& a, const IndexSet& b);

}  // namespace stridemesh::detail
