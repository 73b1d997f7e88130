#pragma once

// Collectives on small host messages, made of exchanges. `ranks` lists who takes part, in the same
// order on each; empty means every rank. They do not check that all ranks are in the same op, so
// they serve a back end that is starting. Ops use dist/sync/control.h.

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// Each rank's bytes, of any length, in the order of `ranks`.
std::vector<std::string> all_gather_unchecked(Communicator& comm, std::string_view op,
                                              std::string_view mine,
                                              std::span<const int> ranks = {});

/// The bytes of rank `root`.
std::string broadcast_unchecked(Communicator& comm, std::string_view op, int root,
                                std::string_view bytes, std::span<const int> ranks = {});

/// Runs `work`, and returns the type and text of its error as bytes; none if it succeeds.
std::string failure_of(std::string_view op, const std::function<void()>& work);

/// Each rank passes its failure_of(), and all throw the first rank's error. It is also a barrier.
void throw_first_failure(Communicator& comm, std::string_view op, std::string_view own,
                         std::span<const int> ranks = {});

inline void agree_unchecked(Communicator& comm, std::string_view op,
                            const std::function<void()>& work, std::span<const int> ranks = {}) {
  throw_first_failure(comm, op, failure_of(op, work), ranks);
}

/// Communicator::hosts(), from each rank's name for its host.
std::vector<int> number_hosts(const std::vector<std::string>& names);
inline std::vector<int> find_hosts(Communicator& comm, std::string_view own_host) {
  return number_hosts(all_gather_unchecked(comm, "init", own_host));
}

}  // namespace stridemesh::detail
