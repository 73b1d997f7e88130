#pragma once

// Checks of a communicator on device memory, for real ranks and for mock ones.

#include <vector>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::test {

/// All ranks call it.
void check_exchanges(detail::Communicator& comm, Device device);

/// Runs each collective, dtype and op that is offered, and returns how many. `ranks` call it.
int check_collectives(detail::Communicator& comm, Device device, const std::vector<int>& ranks);

}  // namespace stridemesh::test
