#include <algorithm>
#include <array>
#include <utility>

#include <ifaddrs.h>
#include <netdb.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/transport/host_collectives.h>
#include <stridemesh/dist/transport/ucx_channel.h>
#include <stridemesh/dist/transport/ucx_communicator.h>

namespace stridemesh::detail {
namespace {

/// How long a wait polls before it sleeps.
constexpr Seconds kUcxSpinTime{100e-6};
/// How long a wait goes on after it has lost a peer, whose note may yet say why.
constexpr Seconds kUcxLossGrace{0.25};
/// How long ranks try to reach each other before they fall back.
constexpr Seconds kUcxConnectTime{20};

/// A message's tag is the rank of its sender.
constexpr UcxWorker::Tag kUcxWholeTag = ~UcxWorker::Tag();

/// A rank connects to all others, in their order.
UcxWorker::Connection ucx_connection(int rank, int peer) { return peer < rank ? peer : peer - 1; }

class UcxRequest final : public Request {
 public:
  UcxRequest(std::shared_ptr<UcxChannel> channel, std::string_view op, int rank, Seconds timeout)
      : channel_(std::move(channel)), op_(op), rank_(rank), timeout_(timeout) {}

  ~UcxRequest() override {
    if (!messages_.empty())
      channel_->break_off(concat("rank ", rank_, " gave up ", op_, " halfway"));
  }

  void start(std::span<const Send> sends, std::span<const Receive> receives) {
    messages_.reserve(sends.size() + receives.size());
    const auto lock = channel_->messages().lock();
    channel_->check_usable(op_);
    UcxWorker& worker = *channel_->messages().worker;
    // Receives come first, so that a fast peer's bytes land in place and not in UCX's buffers.
    for (const auto& [peer, data, bytes] : receives) {
      messages_.push_back({peer, bytes, worker.receive(peer, kUcxWholeTag, {data, bytes})});
    }
    for (const auto& [peer, data, bytes] : sends) {
      messages_.push_back(
          {peer, 0, worker.send(ucx_connection(rank_, peer), rank_, {data, bytes})});
    }
  }

  void wait() override {
    if (!wait_in_slices(*this, timeout_)) give_up(timeout_cause(rank_, timeout_, missing()));
  }

  bool wait_for(Seconds limit) override {
    if (messages_.empty()) return true;
    const Clock::time_point begin = Clock::now();
    auto lock = channel_->messages().lock();
    for (Clock::time_point last_work = begin;;) {
      channel_->check_usable(op_);
      UcxWorker& worker = *channel_->messages().worker;
      const bool has_worked = worker.progress();
      std::erase_if(messages_, [&](Message& message) {
        return worker.test(message.operation) && message.has_succeeded();
      });
      if (messages_.empty()) return true;

      const Clock::time_point now = Clock::now();
      if (const std::string cause = find_failure(worker, now); !cause.empty()) {
        lock.unlock();
        give_up(cause);
      }
      if (now - begin >= limit) return false;
      if (has_worked) {
        last_work = now;
      } else if (now - last_work < kUcxSpinTime) {
        std::this_thread::yield();
      } else {
        worker.sleep(std::min<Seconds>(limit - (now - begin), kWaitSlice));
      }
    }
  }

  std::vector<int> missing() const override {
    std::vector<int> peers;
    peers.reserve(messages_.size());
    for (const Message& message : messages_) peers.push_back(message.peer);
    return peers;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using State = UcxOperation::State;

  struct Message {
    int peer;
    std::size_t expected;  // 0 for a send.
    UcxOperation operation;

    bool has_succeeded() const {
      return operation.state == State::done && operation.received == expected;
    }
  };

  /// The cause to give up, if there is one.
  std::string find_failure(const UcxWorker& worker, Clock::time_point now) {
    for (const auto& [peer, expected, operation] : messages_) {
      if (expected > 0 && (operation.state == State::done || operation.state == State::too_long)) {
        return concat("rank ", peer, " sent ",
                      operation.state == State::done ? concat(operation.received) : "more",
                      " bytes, but rank ", rank_, " expected ", expected);
      }
      const char* error = worker.failure_of(ucx_connection(rank_, peer));
      if (error == nullptr && operation.state != State::pending) error = operation.error;
      if (error == nullptr) continue;
      if (!lost_at_) lost_at_ = now;
      if (now - *lost_at_ < kUcxLossGrace) continue;
      return concat("rank ", rank_, " has lost rank ", peer, ", which failed or ended: ", error);
    }
    return "";
  }

  [[noreturn]] void give_up(const std::string& cause) {
    channel_->break_off(cause);
    fail<CommError>(op_, cause);
  }

  std::shared_ptr<UcxChannel> channel_;
  std::string op_;
  int rank_;
  Seconds timeout_;
  std::vector<Message> messages_;  // Those that have not succeeded.
  std::optional<Clock::time_point> lost_at_;
};

class UcxCommunicator final : public Communicator {
 public:
  UcxCommunicator(const Endpoint& place, Seconds timeout, const std::string& interfaces)
      : Communicator({place.name, place.rank, place.hosts, true, place.has_processes}),
        channel_(UcxChannel::open(interfaces)),
        timeout_(timeout) {}

  /// The length of the first worker's address, and then both.
  std::string address() const {
    const std::string first = address_of(channel_->messages());
    return concat(first.size(), " ", first, address_of(channel_->notes()));
  }

  /// Greets every peer on both workers. A connection that exists shows when its peer dies, and
  /// takes a note with no help from the peer.
  void connect(const std::vector<std::string>& addresses) {
    std::vector<std::byte> bytes(size());
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const std::string& text = addresses[peer];
      const std::size_t start = text.find(' ') + 1;
      const std::size_t length = std::stoul(text);
      connect_to(channel_->messages(), text.substr(start, length));
      connect_to(channel_->notes(), text.substr(start + length));
      post_note({peer, "hello"});
      sends.push_back({peer, &bytes[rank()], 1});
      receives.push_back({peer, &bytes[peer], 1});
    }

    const Seconds limit = std::min(timeout_ / 2, kUcxConnectTime);
    const auto deadline = deadline_after(limit);
    const auto request = start_exchange("ucx", Device::cpu(), sends, receives);
    for (int greeted = 0; !request->wait_for(Seconds(0)) || greeted < size() - 1;) {
      poll_interrupt();
      if (take_note()) {
        ++greeted;
      } else if (std::chrono::steady_clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      } else {
        fail<CommError>("ucx", "UCX did not reach ",
                        request->missing().empty() ? "all ranks" : name_ranks(request->missing()));
      }
    }
  }

  std::unique_ptr<Request> start_exchange(std::string_view op, Device device,
                                          std::span<const Send> sends,
                                          std::span<const Receive> receives) override {
    if (!device.is_cpu()) fail<DeviceError>(op, name(), " cannot move memory of ", device);
    auto request = std::make_unique<UcxRequest>(channel_, op, rank(), timeout_);
    request->start(sends, receives);
    return request;
  }

  bool post_note(const Note& note) override {
    if (channel_->is_inherited()) return false;
    channel_->post_note(ucx_connection(rank(), note.peer), rank(), note.text);
    return true;
  }

  std::optional<Note> take_note() override {
    return channel_->is_inherited() ? std::nullopt : channel_->take_note();
  }

  void abort(const std::string& cause) override { channel_->break_off(cause); }

 private:
  static std::string address_of(SharedUcxWorker& shared) {
    const auto lock = shared.lock();
    return shared.worker->address();
  }

  static void connect_to(SharedUcxWorker& shared, const std::string& address) {
    const auto lock = shared.lock();
    shared.worker->connect(address);
  }

  std::shared_ptr<UcxChannel> channel_;
  Seconds timeout_;
};

std::string numeric_address(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

/// As gloo chooses. UCX itself would use every interface, even a bridge that leads nowhere.
std::string interface_of_host_name() {
  std::array<char, 256> name{};
  addrinfo* resolved = nullptr;
  ifaddrs* interfaces = nullptr;
  std::string found;
  if (gethostname(name.data(), name.size() - 1) == 0 &&
      getaddrinfo(name.data(), nullptr, nullptr, &resolved) == 0 && getifaddrs(&interfaces) == 0) {
    for (const addrinfo* own = resolved; own != nullptr && found.empty(); own = own->ai_next) {
      const std::string wanted = numeric_address(own->ai_addr);
      for (const ifaddrs* one = interfaces; one != nullptr; one = one->ifa_next) {
        if (numeric_address(one->ifa_addr) == wanted) found = one->ifa_name;
      }
    }
  }
  if (resolved != nullptr) freeaddrinfo(resolved);
  if (interfaces != nullptr) freeifaddrs(interfaces);
  return found.empty() ? "lo" : found;
}

}  // namespace

std::unique_ptr<Communicator> over_ucx(std::unique_ptr<Communicator> bootstrap, Seconds timeout,
                                       const std::string& interfaces) {
  std::unique_ptr<UcxCommunicator> ucx;
  // Each rank's result of `step`, or nothing if it failed on any.
  const auto on_all_ranks = [&](const auto& step) -> std::optional<std::vector<std::string>> {
    std::string own;
    try {
      own = concat("+", step());
    } catch (const CommError& error) {
      ucx.reset();  // Its peers then stop waiting for it.
      own = concat("-", error.what());
    }
    std::vector<std::string> all = all_gather_unchecked(*bootstrap, "init", own);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const bool has_failed = all[rank].starts_with('-');
      all[rank].erase(0, 1);
      if (!has_failed) continue;
      if (is_tracing()) {
        trace_instant(TraceKind::op, "host transport",
                      concat(bootstrap->name(), ", since on rank ", rank, ": ", all[rank]));
      }
      return std::nullopt;
    }
    return all;
  };

  const auto addresses = on_all_ranks([&] {
    ucx = std::make_unique<UcxCommunicator>(
        bootstrap->endpoint(), timeout, interfaces.empty() ? interface_of_host_name() : interfaces);
    return ucx->address();
  });
  const auto connect = [&] {
    ucx->connect(*addresses);
    return "";
  };
  if (!addresses || !on_all_ranks(connect)) return bootstrap;
  // No rank closes the bootstrap's connections while another still reads them.
  throw_first_failure(*ucx, "init", "");
  if (is_tracing()) trace_instant(TraceKind::op, "host transport", "ucx");
  return ucx;
}

}  // namespace stridemesh::detail
