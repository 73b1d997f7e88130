// See Note [Handshake] in handshake.h.

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include <boost/uuid/detail/sha1.hpp>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/weight_sync/handshake.h>

namespace stridemesh::detail {
namespace {

/// It is part of every MAC, so peers with another protocol do not get in.
constexpr std::string_view kProtocol = "stridemesh weights 1";
constexpr Seconds kHandshakeTime{10};
/// Beyond so many unfinished handshakes, the oldest is dropped.
constexpr std::size_t kMostCallers = 512;

template <class Value>
struct Signed {
  Value value;
  Mac mac;
};

template <class Value>
std::string_view raw_text(const Value& value) {
  static_assert(std::has_unique_object_representations_v<Value>);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

template <class Value>
std::span<std::byte> raw_bytes(Value& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

template <class... Values>
Mac mac_of_step(const Token& secret, int step, const Values&... values) {
  return hmac(secret, concat(kProtocol, " ", step, raw_text(values)...));
}

/// It takes the same time wherever they differ.
bool same_mac(const Mac& a, const Mac& b) {
  volatile unsigned difference = 0;
  for (std::size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

Mac keyed_sha1(const Token& key, unsigned char pad, std::string_view message) {
  boost::uuids::detail::sha1 hash;
  for (std::size_t i = 0; i < 64; ++i) hash.process_byte((i < key.size() ? key[i] : 0) ^ pad);
  hash.process_bytes(message.data(), message.size());
  boost::uuids::detail::sha1::digest_type words;
  hash.get_digest(words);
  // Boost gives words or bytes, by its version.
  constexpr std::size_t kWidth = sizeof words[0];
  Mac digest{};
  for (std::size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<unsigned char>(words[i / kWidth] >> 8 * (kWidth - 1 - i % kWidth));
  }
  return digest;
}

}  // namespace

Mac hmac(const Token& key, std::string_view message) {
  return keyed_sha1(key, 0x5c, raw_text(keyed_sha1(key, 0x36, message)));
}

std::unique_ptr<Socket> dial(const Ticket& ticket, const Greeting& greeting,
                             const WaitLimit& limit) {
  std::unique_ptr<Socket> socket = Socket::connect(ticket.address, limit);
  const Token nonce = random_token();
  Signed<Token> knock{nonce, mac_of_step(ticket.secret, 1, nonce)};
  Signed<Token> answer{};
  socket->send(raw_bytes(knock), limit);
  try {
    socket->receive(raw_bytes(answer), limit);
  } catch (const CommError&) {
    if (!socket->has_ended()) throw;
  }
  if (!same_mac(answer.mac, mac_of_step(ticket.secret, 2, nonce, answer.value))) {
    fail<WrongSecret>(kWeightSync, "what listens on ", ticket.address,
                      " does not accept the ticket, or has another version of stridemesh");
  }
  Signed<Greeting> last{greeting, mac_of_step(ticket.secret, 3, nonce, answer.value, greeting)};
  socket->send(raw_bytes(last), limit);
  return socket;
}

struct Listener::Caller {
  std::unique_ptr<Socket> socket;
  std::chrono::steady_clock::time_point deadline = deadline_after(kHandshakeTime);
  Signed<Token> knock{};
  Signed<Greeting> last{};
  std::optional<Token> challenge{};
  std::size_t heard = 0;  // Of the current step.
};

Listener::Listener(std::unique_ptr<Socket> socket, const Token& secret, Admit admit)
    : socket_(std::move(socket)),
      secret_(secret),
      admit_(std::move(admit)),
      thread_([this] { run(); }) {}

Listener::~Listener() {
  socket_->shut_down();
  thread_.join();
}

// Returns whether the handshake goes on.
bool Listener::hear(Caller& caller) const {
  const std::span step = caller.challenge ? raw_bytes(caller.last) : raw_bytes(caller.knock);
  caller.heard += caller.socket->receive_some(step.subspan(caller.heard));
  if (caller.heard < step.size()) return true;
  const Token& nonce = caller.knock.value;
  if (caller.challenge) {
    const auto& [greeting, mac] = caller.last;
    if (same_mac(mac, mac_of_step(secret_, 3, nonce, *caller.challenge, greeting))) {
      admit_(greeting, std::move(caller.socket));
    }
    return false;
  }
  if (!same_mac(caller.knock.mac, mac_of_step(secret_, 1, nonce))) return false;
  caller.challenge = random_token();
  caller.heard = 0;
  Signed<Token> answer{*caller.challenge, mac_of_step(secret_, 2, nonce, *caller.challenge)};
  return caller.socket->send_some(raw_bytes(answer)) == sizeof answer;
}

void Listener::run() {
  ignore_interrupts_on_this_thread();
  std::deque<Caller> callers;
  std::vector<pollfd> watched;
  while (true) {
    watched.clear();
    for (const Caller& caller : callers) watched.push_back(caller.socket->watch(POLLIN));
    watched.push_back(socket_->watch(POLLIN));
    poll_sockets(watched, Seconds(callers.empty() ? -1 : 1));
    if ((watched.back().revents & POLLHUP) != 0) return;

    const auto now = std::chrono::steady_clock::now();
    for (std::size_t i = 0; i < callers.size(); ++i) {
      Caller& caller = callers[i];
      try {
        if (watched[i].revents != 0 ? hear(caller) : now < caller.deadline) continue;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller sees the end.
      }
      caller.socket.reset();
    }
    std::erase_if(callers, [](const Caller& caller) { return !caller.socket; });

    if (watched.back().revents == 0) continue;
    std::unique_ptr<Socket> guest = socket_->accept();
    // With no descriptor left, the call stays in the queue.
    if (!guest) std::this_thread::sleep_for(kWaitSlice);
    if (!callers.empty() && (!guest || callers.size() == kMostCallers)) callers.pop_front();
    if (guest) callers.push_back({std::move(guest)});
  }
}

}  // namespace stridemesh::detail
