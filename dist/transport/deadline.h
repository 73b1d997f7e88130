#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

using Seconds = std::chrono::duration<double>;

/// How often a wait looks up from its messages.
inline constexpr Seconds kWaitSlice{0.02};

/// Now plus `timeout`, which may be infinite.
std::chrono::steady_clock::time_point deadline_after(Seconds timeout);

/// "rank 3" or "ranks 1, 2, 5": sorted, without repeats, and cut short if there are many.
std::string name_ranks(std::vector<int> ranks);

/// The cause of a CommError for a wait of `rank` that ran out.
std::string timeout_cause(int rank, Seconds timeout, std::vector<int> peers,
                          std::string_view remark = {});

/// The cause of a CommError for a wait that cannot end, since `peer` has gone.
std::string departure_cause(int rank, int peer, int exit_status = 0);

std::string interrupt_cause(int rank);

/// Request::wait() out of wait_for(), for use outside a context. Returns false at the timeout.
bool wait_in_slices(Request& request, Seconds timeout);

}  // namespace stridemesh::detail
