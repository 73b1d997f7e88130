#pragma once

// Small host messages with which ranks agree on metadata and on failure. They are not counted in
// Stats. `ranks` lists who takes part, in the same order on each; empty means every rank. On a
// context's communicator, each function first checks that all are in the same op.

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/transport/host_collectives.h>

namespace stridemesh::detail {

/// Each rank's bytes, of any length, in the order of `ranks`.
std::vector<std::string> all_gather_bytes(Communicator& comm, std::string_view op,
                                          std::string_view mine, std::span<const int> ranks = {});

/// The bytes of rank `root`.
std::string broadcast_bytes(Communicator& comm, std::string_view op, int root,
                            std::string_view bytes, std::span<const int> ranks = {});

/// Runs `work`, which must not communicate. If it throws on any rank, all throw the first such
/// rank's error, with the same type and text. It is also a barrier.
void agree(Communicator& comm, std::string_view op, const std::function<void()>& work,
           std::span<const int> ranks = {});

}  // namespace stridemesh::detail
