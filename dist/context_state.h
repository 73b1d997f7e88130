#pragma once

#include <functional>
#include <memory>

#include <stridemesh/dist/comm/communicator.h>
#include <stridemesh/dist/context.h>

namespace stridemesh::detail {

/// All that one rank keeps between ops.
class ContextState {
 public:
  ContextState(std::unique_ptr<Communicator> communicator, Device own_device,
               const ContextOptions& own_options);

  /// The communicator, once the work that was started in the background has ended.
  Communicator& comm();

  const int rank;
  const int world_size;
  const Device device;
  const ContextOptions options;
  Stats stats;
  int no_communication_depth = 0;

 private:
  std::unique_ptr<Communicator> comm_;
};

/// Checks the options. It does not communicate.
Context make_context(std::unique_ptr<Communicator> communicator, Device device,
                     const ContextOptions& options);

}  // namespace stridemesh::detail
