#pragma once

// Note [Sharing a host]
//
// The ranks of a host share one segment of memory, with a ring for each ordered pair of them.
// Messages go through those rings, and so do the strided boxes of a move (dist/execute/direct.h),
// with no system call unless a rank has gone to sleep. Where a rank can reach its peer's memory, a
// ring may carry just an address.

#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/storage.h>
#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>
#include <stridemesh/dist/transport/ring.h>

namespace stridemesh::detail {

enum class Progress : std::uint8_t { none, some, done };

/// A request that moves on only while its rank polls it.
class PolledRequest : public Request {
 public:
  virtual Progress poll() = 0;
  /// Whether a peer's write to a ring is all that can let it move on.
  virtual bool may_sleep() const { return true; }
  /// Whether it fills rings many times over, so that throughput counts and latency does not.
  virtual bool is_long() const { return false; }
};

/// One rank's view of its host's segment.
class SharedHost {
 public:
  enum class Ranks : std::uint8_t { threads, processes };

  struct alignas(2 * RingEnd::kLine) RankState {
    std::atomic<std::uint32_t> is_asleep;
    std::atomic<bool> has_withdrawn;  ///< The addresses that it gave out are no longer good.
    int pid;
    std::uint64_t mark;                          ///< A random number.
    const void* mark_address;                    ///< Of a copy in its private memory.
    std::atomic<std::int64_t> bytes_to_receive;  ///< In its last long stage; a hint for senders.
  };

  /// From one rank to another.
  struct Pair {
    RingEnd::Counters data;
    RingEnd::Counters notes;
    std::atomic<bool> can_fetch;
    std::atomic<bool> is_fetching;
  };

  struct Peer {
    int rank = -1;
    RingEnd out{}, in{}, notes_out{}, notes_in{};
    RankState* state = nullptr;
    Pair* to = nullptr;
    Pair* from = nullptr;
    /// Of the last probes, each bit says whether the peer's core was slow to reach.
    std::uint8_t slow_probes = 0xff;
    std::uint8_t probe_turn = 0;

    /// Whether bytes reach it sooner through memory than through the caches.
    bool is_far() const { return std::popcount(slow_probes) > 4; }
  };

  /// The cause of a CommError, if a peer will never come.
  using WhyGone = std::function<std::optional<std::string>(int peer)>;

  static std::int64_t segment_bytes(int ranks, Ranks kind);

  /// `segment` starts out zeroed, and `ranks` lists the host's ranks, in one order for all.
  SharedHost(Storage segment, Ranks kind, std::span<const int> ranks, int rank, WhyGone why_gone);

  const Storage& segment() const { return segment_; }
  bool has_threads() const { return kind_ == Ranks::threads; }
  RankState& own_state() const { return *own_; }
  /// Whether it has more ranks than cores.
  bool is_crowded() const { return is_crowded_; }

  /// Null for this rank, and for those of other hosts.
  Peer* peer(int rank) {
    return rank < std::ssize(places_) && places_[rank] >= 0 ? &peers_[places_[rank]] : nullptr;
  }
  std::span<Peer> peers() { return peers_; }

  /// RingEnd::publish(), which also wakes the peer.
  static bool publish(const Peer& peer, RingEnd& ring);

  /// publish() for a message of a line or two. Now and then it also times the trip of that line,
  /// since the system may move a rank to a core that shares no cache with its peer's.
  static bool publish_and_probe(Peer& peer);

  /// Polls for about `limit` at most. Throws CommError if it waits for a peer that has gone.
  Progress wait(std::string_view op, PolledRequest& request, Seconds limit);

  /// After a failure: once it returns, no peer uses an address that this rank gave out.
  void withdraw();

 private:
  void sleep(PolledRequest& request, Seconds limit, Progress& progress);

  Storage segment_;
  Ranks kind_;
  RankState* own_ = nullptr;
  std::vector<Peer> peers_;
  std::vector<int> places_;  // In peers_, by rank.
  WhyGone why_gone_;
  bool is_crowded_;
};

/// Maps `bytes` of the file, or zeroed memory of this process if `descriptor` is -1. Pages cost
/// nothing until they are used.
Storage map_segment(std::int64_t bytes, int descriptor = -1);

}  // namespace stridemesh::detail
