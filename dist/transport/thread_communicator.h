#pragma once

#include <memory>
#include <string>
#include <vector>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

class MessageMatcher;

/// Ranks that are threads of one process. They move host memory only.
class ThreadGroup {
 public:
  /// One rank for each entry of `hosts`, which names the host that it pretends to be on.
  ThreadGroup(const std::vector<std::string>& hosts, Seconds timeout);

  /// Call it once for each rank. The communicator may outlive the group.
  std::unique_ptr<Communicator> communicator(int rank) const;

  /// `rank` will start nothing more, so a wait for it throws CommError at once.
  void finish(int rank) const;

  /// Every wait that is not over yet throws CommError, now and from now on.
  void abort(const std::string& cause) const;

 private:
  std::shared_ptr<MessageMatcher> matcher_;
};

}  // namespace stridemesh::detail
