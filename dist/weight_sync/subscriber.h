#pragma once

/// @file
/// The engine's end of a weight sync between two jobs.

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/transfer/transfer_side.h>

namespace stridemesh {

/// One tensor that a Publisher offers.
struct PublishedTensor {
  /// Its global `shape` and its `dtype`.
  Dims shape;
  DType dtype = DType::float32;
};
/// What a Publisher offers, by name.
using Listing = std::map<std::string, PublishedTensor>;

/// The trainer is gone, is late, or has no such version. The engine's context stays usable, and so
/// does the Subscriber.
class PullError : public CommError {
 public:
  /// @private
  PullError(const std::string& text, bool weights_are_whole)
      : CommError(text), is_whole(weights_are_whole) {}

  /// As Subscriber::is_whole().
  bool is_whole;
};

/// The options of a Subscriber.
struct SubscriberOptions {
  /// Whether a wanted element that the trainer lacks is an error. Otherwise it keeps its value.
  bool strict = true;
  /// How long to wait for the trainer; by default the context's timeout.
  std::optional<std::chrono::duration<double>> timeout{};
  /// Whether each pull compares checksums of what was read and written. Either job may ask for it.
  bool checksums = false;
  /// Whether host memory may cross hosts over UCX, which authenticates nobody. Both jobs must ask.
  bool ucx = false;
};

/// Copies a Publisher's weights into this job's tensors. All ranks of the context make it and call
/// pull() together, and all get the same result or error. One thread uses it at a time.
/// @code
/// sm::Publisher out(ctx, {{"x", x}});  // Usually in another job.
/// out.publish(7);
/// const sm::DistTensor columns = sm::empty({4, 6}, mesh, {sm::Shard(1)});
/// sm::Subscriber weights(ctx, out.ticket(), sm::TransferSide{{"x", columns}});
/// const std::int64_t version = weights.pull();
/// assert(version == 7 && sm::item(columns[{3, 5}])->to<float>() == 23);
/// @endcode
class Subscriber {
 public:
  /// Makes the targets from what the trainer offers. It is called on all ranks together, at first
  /// and whenever the listing has changed.
  using Targets = std::function<TransferSide(const Listing&)>;

  /// Waits for the trainer, connects and plans. It writes nothing.
  /// @param ticket The path of the Publisher's ticket, or its text. Only that of rank 0 counts.
  /// @param targets What this rank wants, or a function that says so.
  Subscriber(const Context& context, const std::string& ticket, Targets targets,
             const SubscriberOptions& options = {});
  Subscriber(const Context& context, const std::string& ticket, const TransferSide& targets,
             const SubscriberOptions& options = {});

  /// Brings the targets to the version that was published last, and connects again if it must.
  /// @param version It waits until there is a version that is at least this.
  /// @param timeout How long it waits for that.
  /// @param check Each rank calls it at first and right before it writes. It must not communicate.
  /// @return The version that the targets now hold.
  /// @communicates Each rank reads what its targets want from the trainer's ranks.
  /// @throws PullError if the trainer is gone, is late, or has no such version.
  std::int64_t pull(std::optional<std::int64_t> version = std::nullopt,
                    std::optional<std::chrono::duration<double>> timeout = std::nullopt,
                    const std::function<void()>& check = nullptr);

  /// The next pull() plans again on all ranks, and copies even a version that they have had.
  void set_targets(Targets targets);
  void set_targets(const TransferSide& targets);

  /// The version that the targets hold. There is none before the first pull, and while is_whole()
  /// is false.
  std::optional<std::int64_t> version() const;
  /// False from a pull that failed after it began to write, until the next one that succeeds.
  bool is_whole() const;
  /// What the trainer offers.
  const Listing& published() const;

  /// unwritten(), unread() and bytes_received() are as in Transfer, for the last plan.
  const std::map<std::string, std::int64_t>& unwritten() const;
  const std::vector<std::string>& unread() const;
  std::int64_t bytes_received() const;
  /// What reached this rank over TCP in the last pull that copied, after deltas.
  std::int64_t socket_bytes() const;
  /// How often this rank has begun to write its targets.
  std::int64_t copies() const;

  /// Disconnects, so that the trainer waits for this engine no more. A later pull() connects again.
  void close();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace stridemesh
