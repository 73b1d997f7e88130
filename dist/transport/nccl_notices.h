#pragma once

// Note [Aborting NCCL]
// An aborted NCCL kernel still tells its peers that its data is ready, so a slower peer would take
// stale bytes as good. So a rank tells all others over the host's communicator before it aborts,
// and a wait for the device reads those notices before it lets the program see any result.

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// A rank's word that it is about to abort NCCL.
struct AbortNotice {
  std::uint64_t finished = 0;  ///< Its NCCL transfers with this rank that are known to be good.
  bool loses_work = false;     ///< If so, other ranks may pass its stale bytes on.
  std::string cause;
};

/// Carries AbortNotices among the other notes of the host's communicator, and lets the NCCL
/// watchdog and waits for the device share that communicator's notes with the context.
class AbortNotices {
 public:
  explicit AbortNotices(std::shared_ptr<Communicator> host);

  /// The calling thread is using the context.
  void note_caller();
  /// Whether this thread may send and read notices: not every host takes calls from any thread.
  bool are_within_reach() const { return any_thread_ || caller_ == std::this_thread::get_id(); }

  /// `finished` is by rank.
  void send(std::span<const std::uint64_t> finished, bool loses_work, const std::string& cause);
  /// All that have arrived, by sender.
  std::map<int, AbortNotice> read();

  // The host's own functions, for the context.
  bool post_note(const Note& note);
  std::optional<Note> take_note();
  void abort_host(const std::string& cause);

 private:
  void sort_incoming();

  const std::shared_ptr<Communicator> host_;
  const bool any_thread_;
  std::atomic<std::thread::id> caller_ = std::this_thread::get_id();
  std::mutex mutex_;
  std::map<int, AbortNotice> notices_;
  std::deque<Note> other_notes_;
};

}  // namespace stridemesh::detail
