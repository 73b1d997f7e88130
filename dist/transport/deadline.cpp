#include <algorithm>
#include <span>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

std::chrono::steady_clock::time_point deadline_after(Seconds timeout) {
  using Clock = std::chrono::steady_clock;
  constexpr Seconds kLongest = std::chrono::years(100);  // The clock overflows at 292.
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(timeout, kLongest));
}

std::string name_ranks(std::vector<int> ranks) {
  constexpr std::size_t kMostNamed = 16;
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  const std::size_t named = std::min(ranks.size(), kMostNamed);
  return concat(ranks.size() == 1 ? "rank " : "ranks ", join(std::span(ranks).first(named)),
                named < ranks.size() ? concat(" and ", ranks.size() - named, " more") : "");
}

std::string timeout_cause(int rank, Seconds timeout, std::vector<int> peers,
                          std::string_view remark) {
  return concat("rank ", rank, " timed out after ", Scalar(timeout.count()), " s of waiting for ",
                name_ranks(std::move(peers)), remark, "; STRIDEMESH_TIMEOUT sets the limit");
}

std::string departure_cause(int rank, int peer, int exit_status) {
  return concat("rank ", rank, " is waiting for rank ", peer, ", which has already finished",
                exit_status == 0 ? "" : concat(" with status ", exit_status));
}

std::string interrupt_cause(int rank) { return concat("rank ", rank, " was interrupted"); }

bool wait_in_slices(Request& request, Seconds timeout) {
  const auto deadline = deadline_after(timeout);
  while (!request.wait_for(std::min(kWaitSlice, timeout))) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    poll_interrupt();
  }
  return true;
}

}  // namespace stridemesh::detail
