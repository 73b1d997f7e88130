#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include <stridemesh/dense/device.h>

namespace stridemesh {
namespace detail {
class ContextState;

/// STRIDEMESH_TIMEOUT in seconds, or 10 minutes.
std::chrono::duration<double> default_timeout();
/// STRIDEMESH_STAGING_BYTES, or ContextOptions::kAutomatic.
std::int64_t default_staging_bytes();
/// False if that variable is 0.
bool is_switched_on(const char* variable);
}  // namespace detail

/// The limits and checks of a job. Every rank of a context must give the same.
struct ContextOptions {
  /// As `staging_bytes`: 512 MiB over NCCL, and otherwise 64 MiB.
  static constexpr std::int64_t kAutomatic = INT64_MIN;

  /// How long a rank waits for its peers before it throws CommError.
  std::chrono::duration<double> timeout = detail::default_timeout();
  /// The most memory that a rank takes for packed messages, whatever the tensors' sizes.
  std::int64_t staging_bytes = detail::default_staging_bytes();
  /// Whether ranks check that they are running the same op before data moves.
  bool fingerprints = detail::is_switched_on("STRIDEMESH_FINGERPRINTS");
  /// Whether the ranks of a host copy through memory that they share, and not by messages.
  bool direct_copies = detail::is_switched_on("STRIDEMESH_DIRECT_COPIES");
};

/// What this rank has moved to and from other ranks. Metadata is not counted.
struct Stats {
  /// `bytes_sent` and `bytes_received` count the data of tensors.
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  std::int64_t bytes_sent_off_host = 0;  ///< The part of bytes_sent that went to other hosts.
  /// How many messages it has sent.
  std::int64_t messages = 0;
  /// The most memory that packed messages have taken at once.
  std::int64_t peak_staging_bytes = 0;
};

/// One rank's place in a job: its communicator, device, counters and plan cache. It is a shared
/// handle, which one thread uses at a time. Get one from init() or run_threads().
class Context {
 public:
  /// @private
  explicit Context(std::shared_ptr<detail::ContextState> state) : state_(std::move(state)) {}

  /// This is rank() of world_size() ranks, counted from 0.
  int rank() const;
  int world_size() const;
  /// Where new shards are put.
  Device device() const;
  /// "threads", "mpi", "nccl", or the name of the program's own Transport.
  std::string comm_name() const;
  /// The options that the context runs with.
  const ContextOptions& options() const;

  /// This rank's traffic since the start, or since reset_stats(). Neither communicates.
  /// @code
  /// ctx.reset_stats();
  /// sm::reshard(x, {sm::Replicate()});
  /// assert(ctx.stats().bytes_received == x.nbytes() / 2);
  /// @endcode
  Stats stats() const;
  void reset_stats() const;

  /// Returns once every rank has called it.
  /// @throws CommError if a rank has failed, runs another op or does not come within the timeout.
  void barrier() const;

  /// @private
  detail::ContextState& state() const { return *state_; }
  friend bool operator==(const Context&, const Context&) = default;

 private:
  std::shared_ptr<detail::ContextState> state_;
};

/// While it lives, an op that would move data between ranks throws ValueError on all its ranks.
class [[nodiscard]] NoCommunication {
 public:
  /// Forbids moves on `context`. Metadata may still be exchanged.
  explicit NoCommunication(Context context);
  NoCommunication(const NoCommunication&) = delete;
  NoCommunication& operator=(const NoCommunication&) = delete;
  ~NoCommunication();

 private:
  Context context_;
};

/// A guard that proves that a piece of code moves no data. Every rank must hold one.
/// @code
/// const auto guard = sm::no_communication(ctx);
/// sm::fill_(sm::diagonal(sm::flip(x, {0})), 0);
/// @endcode
inline NoCommunication no_communication(const Context& context) { return NoCommunication(context); }

}  // namespace stridemesh
