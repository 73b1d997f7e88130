#pragma once

// How the host waits for a stream. Work that needs other ranks can fail or never end, and CUDA's
// own waits would notice neither.

#include <exception>
#include <memory>
#include <string_view>

namespace stridemesh::detail::cuda {

/// Knows of queued work that needs other ranks.
class StreamWatcher {
 public:
  virtual ~StreamWatcher() = default;
  /// Any thread calls it, now and then during a wait for the device and once at its end. It throws
  /// to end the wait, or if the results cannot be trusted.
  virtual void check_queued_work() = 0;
};

void add_watcher(int index, std::weak_ptr<StreamWatcher> watcher);
bool has_watchers(int index);

/// Queued work has failed, so results on the device are wrong: the next call that waits for the
/// device throws `error` in place of returning them. Null withdraws it.
void set_pending_error(int index, std::exception_ptr error);

/// Waits for the current stream of the device `index`, which must be the current device.
void wait_for_stream(std::string_view op, int index);

}  // namespace stridemesh::detail::cuda
