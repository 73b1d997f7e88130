#pragma once

/// @file
/// The trainer's end of a weight sync between two jobs.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/transfer/quantize.h>
#include <stridemesh/dist/transfer/transfer_side.h>

namespace stridemesh {

/// The options of a Publisher. All ranks give the same, except for `address`.
struct PublisherOptions {
  /// The path at which rank 0 writes the ticket. Or an earlier ticket's text, whose address, port
  /// and secret are then used again. If it is empty, only ticket() has one.
  std::string ticket{};
  /// Where this rank listens: a network interface, a host name or an address. By default loopback.
  std::string address{};
  /// Whether engines read the sources themselves while publish() waits, and not a snapshot.
  bool live = false;
  /// How long publish() waits for engines, if `live`.
  std::chrono::duration<double> deadline{60};
  /// The most snapshots. One beyond the first is made only if engines are reading all others.
  int snapshots = 2;
  /// The snapshot holds these sources in a narrower format. If `live`, only they are copied, and
  /// only until publish() returns.
  QuantizeRules quantize{};
  /// Whether each pull compares checksums of what was read and written. Either job may ask for it.
  bool checksums = false;
  /// Whether only the bytes that differ from an engine's last pull cross hosts.
  bool deltas = false;
  /// Whether host memory may cross hosts over UCX, which authenticates nobody. Both jobs must ask.
  bool ucx = false;
  /// Whether device memory goes over NCCL where every rank of both jobs has a GPU of its own. By
  /// default only if `live`: beside the trainer's own NCCL calls it can deadlock.
  std::optional<bool> nccl{};
  /// Whether engines on this host read `live` weights straight from the GPU. They can then write
  /// that memory too, and one that dies in a pull may leave the GPU waiting.
  bool cuda_ipc = false;
  /// How long a silent engine is served; by default the context's timeout.
  std::optional<std::chrono::duration<double>> timeout{};
};

/// Offers versions of this job's weights to the Subscribers of other jobs, from threads of its own.
/// All ranks of the context make it and call its functions together, except for the const ones and
/// close(). One thread uses it at a time. It keeps its sources alive.
/// @code
/// sm::Publisher out(ctx, {{"x", x}}, {.ticket = "weights.ticket"});
/// out.publish(/*version=*/1);
/// assert(out.version() == 1);
/// @endcode
class Publisher {
 public:
  /// Starts to listen. Engines can connect and plan from now on.
  Publisher(const Context& context, const TransferSide& sources,
            const PublisherOptions& options = {});

  /// Offers the sources' current values, and returns once they may change again.
  /// @param version It must be above the last one, and by default is so by one.
  /// @param check Each rank calls it first, and it must not communicate. If it throws on any rank,
  ///     all throw and the last version stays.
  /// @return The number of engines that missed the deadline.
  int publish(std::optional<std::int64_t> version = std::nullopt,
              const std::function<void()>& check = nullptr);

  /// Replaces the sources for the next publish(). Engines plan again only if more than the
  /// addresses has changed. It does not communicate, and not every rank need call it.
  void set_sources(const TransferSide& sources);

  /// Returns how many engines are connected, once there are `count` or `timeout` has passed.
  int wait_for_engines(int count,
                       std::optional<std::chrono::duration<double>> timeout = std::nullopt);
  /// Returns how many connected engines lack the last version, once there are none or `timeout`
  /// has passed. A trainer calls it before it ends.
  int wait_for_pulls(std::optional<std::chrono::duration<double>> timeout = std::nullopt);

  /// The ticket's text, which has the secret.
  const std::string& ticket() const;
  /// The last version that was published.
  std::optional<std::int64_t> version() const;
  /// The memory that this rank's snapshots take now.
  std::int64_t snapshot_bytes() const;

  /// Disconnects all engines at once, frees the snapshots and removes the ticket's file.
  void close();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace stridemesh
