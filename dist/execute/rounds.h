#pragma once

#include <span>
#include <string_view>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/execute/task.h>
#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// What the rounds need of a context.
struct Wire {
  Communicator& comm;
  const Hosts& hosts;
  Stats& stats;
  std::int64_t staging_limit;

  void count_sent(int peer, std::int64_t bytes) const;
};

/// Runs tasks in shared rounds of bounded size. All ranks give the same moves in the same order.
void run_rounds(std::string_view op, const Wire& wire, std::span<const Task> tasks);

}  // namespace stridemesh::detail
