#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace stridemesh {

/// One rank's end of a program's own way to move bytes between ranks. init_from_transport() makes a
/// Context of it, which adds collectives, mismatch checks, timeouts and device memory.
///
/// The library calls it from one thread at a time, and gives it only host memory. An exception from
/// start() or wait_for() becomes a CommError, and ends the context.
class Transport {
 public:
  /// A message to another rank.
  struct Send {
    /// The `bytes` at `data` go to the rank `peer`.
    int peer;
    const std::byte* data;
    std::size_t bytes;
  };

  /// A message from another rank.
  struct Receive {
    /// The `bytes` from the rank `peer` are written to `data`.
    int peer;
    std::byte* data;
    std::size_t bytes;
  };

  /// The messages of one start(). It does not outlive its transport.
  class Exchange {
   public:
    /// After a failure it may be destroyed unfinished. It must never touch its buffers after that.
    virtual ~Exchange() = default;
    /// Returns true once every receive buffer is filled and every send buffer may be reused, or
    /// false after about `limit`. The other exchanges in flight must make progress meanwhile.
    virtual bool wait_for(std::chrono::duration<double> limit) = 0;
  };

  virtual ~Transport() = default;

  /// This rank, from 0 to size() - 1.
  virtual int rank() const = 0;
  /// The number of ranks.
  virtual int size() const = 0;

  /// Starts all these messages, without waiting for their peers. The messages from one rank to
  /// another match its receives in the order in which both were started and listed. Both ends give
  /// the same size, which is never 0 and may pass 2 GiB. A rank is never its own peer. Either list
  /// may be empty. The lists live only during the call, and the buffers until the exchange ends.
  virtual std::unique_ptr<Exchange> start(std::span<const Send> sends,
                                          std::span<const Receive> receives) = 0;

  /// What Context::comm_name() and error messages call it.
  virtual std::string name() const { return "custom"; }
  /// A name that is equal on the ranks of one host; by default the machine's. Plans send fewer
  /// bytes between hosts, and the ranks of a host take its GPUs in turn.
  virtual std::string host() const;
  /// Whether a thread of the library may call it while the program's thread goes on. If not,
  /// asynchronous ops finish before they return.
  virtual bool allows_background_thread() const { return false; }
  /// Says that this rank has failed, and will send and receive no more. If the transport makes its
  /// peers' wait_for() throw `cause`, they fail at once. Otherwise they wait until their timeout.
  virtual void abort(const std::string& /*cause*/) noexcept {}
};

}  // namespace stridemesh
