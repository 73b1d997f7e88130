#pragma once

#include <memory>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

/// Moves host memory over a program's own transport, all of whose ranks call this together.
std::unique_ptr<Communicator> make_custom_communicator(std::unique_ptr<Transport> transport,
                                                       Seconds timeout);

}  // namespace stridemesh::detail
