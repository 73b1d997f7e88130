#pragma once

// TCP sockets whose waits have a deadline and end on an interrupt. Failures throw CommError.

#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <poll.h>
#include <sys/uio.h>

#include <stridemesh/dense/descriptor.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

/// What errors below Publisher and Subscriber call their op.
inline constexpr std::string_view kWeightSync = "weight sync";

struct SocketAddress {
  std::string host;  ///< Numeric.
  int port = 0;
};

/// "10.0.0.1:80" or "[::1]:80".
std::string to_string(const SocketAddress& address);

/// The numeric address of a network interface, a host name or an address. Throws ValueError.
std::string numeric_host(std::string_view op, const std::string& name);
/// The network interface that has this address.
std::string interface_of(const std::string& host);

struct WaitLimit {
  std::chrono::steady_clock::time_point end;
  const std::atomic<bool>* is_cancelled = nullptr;

  /// Throws if the wait for `whom` must end.
  void check(std::string_view whom) const;
};

/// Returns whether any is ready. A negative `limit` waits for ever.
bool poll_sockets(std::span<pollfd> sockets, Seconds limit);

/// A forked child closes its copy, so that it hides neither this process's death nor its port.
class Socket final : HeldAcrossFork {
 public:
  static std::unique_ptr<Socket> listen(const SocketAddress& address);
  static std::unique_ptr<Socket> connect(const SocketAddress& address, const WaitLimit& limit);
  /// Null if nobody is waiting.
  std::unique_ptr<Socket> accept() const;

  Socket(Descriptor descriptor, std::string other_end);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { delist(); }

  /// What errors call the other end.
  std::string peer;

  SocketAddress local_address() const;
  pollfd watch(int events) const { return {descriptor_.get(), static_cast<short>(events), 0}; }
  /// Whether either end has closed it.
  bool has_ended() const;
  /// Any thread may call it. It ends all waits at both ends.
  void shut_down() const;

  // These do not wait, and return how many bytes have moved.
  std::size_t send_some(std::span<iovec> parts) const;
  std::size_t send_some(std::span<const std::byte> bytes) const;
  std::size_t receive_some(std::span<iovec> parts) const;
  std::size_t receive_some(std::span<std::byte> bytes) const;

  void send(std::span<const std::byte> bytes, const WaitLimit& limit) const;
  void receive(std::span<std::byte> bytes, const WaitLimit& limit) const;

  /// A text travels behind its length, which is at most kLongestText.
  static constexpr std::size_t kLongestText = std::size_t{256} << 20;
  void send_text(std::string_view text, const WaitLimit& limit) const;
  std::string receive_text(const WaitLimit& limit, std::size_t longest = kLongestText) const;

 private:
  bool try_hold() override { return true; }
  void let_go(bool in_child) override;
  void wait_for(int events, const WaitLimit& limit) const;
  std::size_t bytes_moved(ssize_t result) const;

  Descriptor descriptor_;
};

}  // namespace stridemesh::detail
