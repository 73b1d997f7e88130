#pragma once

#include <memory>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// Lets a communicator that reads only host memory carry device buffers, through pinned memory.
/// CPU exchanges and collectives pass straight through.
std::unique_ptr<Communicator> with_host_staging(std::unique_ptr<Communicator> host_only);

}  // namespace stridemesh::detail
