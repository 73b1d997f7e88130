#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>
#include <vector>

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/weight_sync/socket.h>

namespace stridemesh::detail {
namespace {

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

std::string error_text(int number) { return std::generic_category().message(number); }

AddressList look_up(const SocketAddress& address, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int code = getaddrinfo(address.host.c_str(), concat(address.port).c_str(), &hints, &found);
  return {code == 0 ? found : nullptr, freeaddrinfo};
}

SocketAddress describe_address(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{'0'};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), std::stoi(port.data())};
}

/// Pairs of a name and an address, IPv4 first.
std::vector<std::pair<std::string, std::string>> network_interfaces() {
  std::vector<std::pair<std::string, std::string>> interfaces;
  ifaddrs* list = nullptr;
  getifaddrs(&list);
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* one = list; one != nullptr; one = one->ifa_next) {
      if (one->ifa_addr == nullptr || one->ifa_addr->sa_family != family) continue;
      interfaces.emplace_back(one->ifa_name, describe_address(one->ifa_addr).host);
    }
  }
  return interfaces;
}

void set_socket_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// Accepted sockets inherit these. Keep-alives notice a host that has vanished within a minute.
std::pair<Descriptor, AddressList> open_socket(const SocketAddress& address) {
  AddressList found = look_up(address, AI_NUMERICHOST);
  if (!found) fail<CommError>(kWeightSync, "'", address.host, "' is not a numeric address");
  Descriptor opened(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened) fail<CommError>(kWeightSync, "cannot open a socket: ", error_text(errno));
  set_socket_option(opened, SOL_SOCKET, SO_REUSEADDR, 1);
  set_socket_option(opened, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_socket_option(opened, IPPROTO_TCP, TCP_NODELAY, 1);
  set_socket_option(opened, IPPROTO_TCP, TCP_KEEPIDLE, 20);
  set_socket_option(opened, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_socket_option(opened, IPPROTO_TCP, TCP_KEEPCNT, 6);
  return {std::move(opened), std::move(found)};
}

}  // namespace

std::string to_string(const SocketAddress& address) {
  const bool is_ipv6 = address.host.find(':') != std::string::npos;
  return concat(is_ipv6 ? "[" : "", address.host, is_ipv6 ? "]:" : ":", address.port);
}

std::string numeric_host(std::string_view op, const std::string& name) {
  for (const auto& [interface, host] : network_interfaces()) {
    if (interface == name) return host;
  }
  const AddressList found = look_up({name}, 0);
  if (!found) {
    fail<ValueError>(op, "the address '", name, "' is no network interface, host name or number");
  }
  std::string host = describe_address(found->ai_addr).host;
  if (host == "0.0.0.0" || host == "::") {
    fail<ValueError>(op, "engines cannot connect to the address '", name,
                     "'; name one interface, such as 'eth0'");
  }
  return host;
}

std::string interface_of(const std::string& host) {
  for (const auto& [interface, own] : network_interfaces()) {
    if (own == host) return interface;
  }
  return "lo";
}

void WaitLimit::check(std::string_view whom) const {
  poll_interrupt();
  if (is_cancelled != nullptr && *is_cancelled) fail<CommError>(kWeightSync, "it was closed");
  if (std::chrono::steady_clock::now() < end) return;
  fail<CommError>(kWeightSync, "no answer came in time from ", whom);
}

bool poll_sockets(std::span<pollfd> sockets, Seconds limit) {
  const auto nanoseconds = static_cast<std::int64_t>(std::min(limit.count(), 3600.0) * 1e9);
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  return ppoll(sockets.data(), sockets.size(), limit.count() < 0 ? nullptr : &time, nullptr) > 0;
}

Socket::Socket(Descriptor descriptor, std::string other_end)
    : peer(std::move(other_end)), descriptor_(std::move(descriptor)) {
  enlist();
}

void Socket::let_go(bool in_child) {
  if (in_child) descriptor_ = Descriptor();
}

std::unique_ptr<Socket> Socket::listen(const SocketAddress& address) {
  auto [opened, found] = open_socket(address);
  if (bind(opened.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(opened.get(), SOMAXCONN) != 0) {
    const std::string cause = error_text(errno);
    fail<CommError>(kWeightSync, "cannot listen on ", address, ": ", cause);
  }
  return std::make_unique<Socket>(std::move(opened), "");
}

std::unique_ptr<Socket> Socket::connect(const SocketAddress& address, const WaitLimit& limit) {
  auto [opened, found] = open_socket(address);
  auto result = std::make_unique<Socket>(std::move(opened), to_string(address));
  const int number = result->descriptor_.get();
  int error = ::connect(number, found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    result->wait_for(POLLOUT, limit);
    socklen_t size = sizeof error;
    getsockopt(number, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error != 0) fail<CommError>(kWeightSync, "cannot reach ", address, ": ", error_text(error));
  return result;
}

std::unique_ptr<Socket> Socket::accept() const {
  Descriptor guest(accept4(descriptor_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  return guest ? std::make_unique<Socket>(std::move(guest), "a peer") : nullptr;
}

SocketAddress Socket::local_address() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(descriptor_.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return describe_address(reinterpret_cast<const sockaddr*>(&address));
}

bool Socket::has_ended() const {
  pollfd own = watch(POLLRDHUP);
  return poll_sockets({&own, 1}, Seconds(0));
}

void Socket::shut_down() const { shutdown(descriptor_.get(), SHUT_RDWR); }

std::size_t Socket::bytes_moved(ssize_t result) const {
  const int error = errno;
  if (result > 0) return result;
  if (result < 0 && (error == EAGAIN || error == EINTR)) return 0;
  fail<CommError>(kWeightSync, "the connection to ", peer, " has ended",
                  result < 0 ? concat(" (", error_text(error), ")") : "");
}

std::size_t Socket::send_some(std::span<iovec> parts) const {
  const msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
  return bytes_moved(sendmsg(descriptor_.get(), &message, MSG_NOSIGNAL));
}

std::size_t Socket::send_some(std::span<const std::byte> bytes) const {
  return bytes_moved(::send(descriptor_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::size_t Socket::receive_some(std::span<iovec> parts) const {
  msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
  return bytes_moved(recvmsg(descriptor_.get(), &message, 0));
}

std::size_t Socket::receive_some(std::span<std::byte> bytes) const {
  return bytes_moved(recv(descriptor_.get(), bytes.data(), bytes.size(), 0));
}

void Socket::wait_for(int events, const WaitLimit& limit) const {
  for (pollfd own = watch(events); !poll_sockets({&own, 1}, kWaitSlice);) limit.check(peer);
}

void Socket::send(std::span<const std::byte> bytes, const WaitLimit& limit) const {
  while (!(bytes = bytes.subspan(send_some(bytes))).empty()) wait_for(POLLOUT, limit);
}

void Socket::receive(std::span<std::byte> bytes, const WaitLimit& limit) const {
  while (!(bytes = bytes.subspan(receive_some(bytes))).empty()) wait_for(POLLIN, limit);
}

void Socket::send_text(std::string_view text, const WaitLimit& limit) const {
  const std::uint64_t length = text.size();
  std::string framed(reinterpret_cast<const char*>(&length), sizeof length);
  send(std::as_bytes(std::span(framed.append(text))), limit);
}

std::string Socket::receive_text(const WaitLimit& limit, std::size_t longest) const {
  std::uint64_t length = 0;
  receive(std::as_writable_bytes(std::span(&length, 1)), limit);
  if (length > longest) {
    fail<CommError>(kWeightSync, peer, " sent a text that passes the limit of ", longest, " bytes");
  }
  std::string text(length, '\0');
  if (length > 0) receive(std::as_writable_bytes(std::span(text)), limit);
  return text;
}

}  // namespace stridemesh::detail
