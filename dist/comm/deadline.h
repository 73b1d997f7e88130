#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace stridemesh::detail {

using Seconds = std::chrono::duration<double>;

/// Now plus `timeout`, which may be infinite.
std::chrono::steady_clock::time_point deadline_after(Seconds timeout);

/// "rank 3" or "ranks 1, 2, 5": sorted, without repeats, and cut short if there are many.
std::string name_ranks(std::vector<int> ranks);

/// The cause of a CommError for a wait of `rank` that ran out.
std::string timeout_cause(int rank, Seconds timeout, std::vector<int> peers);

/// The cause of a CommError for a wait that cannot end, since `peer` has gone.
std::string departure_cause(int rank, int peer);

}  // namespace stridemesh::detail
