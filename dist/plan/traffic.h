#pragma once

#include <string>
#include <vector>

#include <stridemesh/dist/plan/hosts.h>
#include <stridemesh/dist/plan/move_spec.h>

namespace stridemesh::detail {

struct RankTraffic {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  std::int64_t messages_sent = 0;
  std::int64_t messages_received = 0;
};

/// What a move sends over all ranks. Messages are counted before large ones are split into rounds.
struct Traffic {
  std::string op;
  std::string collective;  ///< "none", "send/recv", or the collective that could do the move.
  std::int64_t bytes = 0;
  std::int64_t messages = 0;
  std::int64_t bytes_between_hosts = 0;
  std::vector<RankTraffic> ranks;
};

/// Counts without building any rank's plan. The time grows with the number of messages.
Traffic tally(const MoveSpec& spec, const Hosts& hosts, DType source, DType target);

}  // namespace stridemesh::detail
