#include <algorithm>
#include <utility>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/host_collectives.h>
#include <stridemesh/dist/weight_sync/socket_mesh.h>

namespace stridemesh::detail {
namespace {

std::string name_in_link(const SocketMesh& mesh, int rank) {
  return rank < mesh.trainer_ranks() ? concat("the trainer's rank ", rank)
                                     : concat("the engine's rank ", rank - mesh.trainer_ranks());
}

class SocketCommunicator final : public Communicator {
 public:
  SocketCommunicator(SocketMesh& mesh, const std::string& host, Seconds timeout)
      : Communicator({"tcp", mesh.rank(), std::vector<int>(mesh.size()), true, true, true}),
        mesh_(mesh),
        timeout_(timeout) {
    endpoint_.hosts = find_hosts(*this, host);
  }

  std::unique_ptr<Request> start_exchange(std::string_view op, Device device,
                                          std::span<const Send> sends,
                                          std::span<const Receive> receives) override {
    if (!device.is_cpu()) fail<DeviceError>(op, name(), " cannot move memory of ", device);
    check_running(op);
    auto request = std::make_unique<Exchange>(*this, op);
    for (const auto& [peer, data, bytes] : receives) {
      request->add(peer, mesh_.peers()[peer].in, {data, bytes});
    }
    for (const auto& [peer, data, bytes] : sends) {
      request->add(peer, mesh_.peers()[peer].out, {const_cast<std::byte*>(data), bytes});
    }
    for (std::size_t i = 0; i < sends.size(); ++i) {
      SocketMesh::Peer& peer = mesh_.peers()[sends[i].peer];
      const bool is_next = i == 0 || sends[i].peer != sends[i - 1].peer;
      if (is_next && !peer.out.is_idle()) peer.out.advance(*peer.socket);
    }
    return request;
  }

  void check_running(std::string_view op) const override {
    if (failure_) fail<CommError>(op, "the connection has failed earlier: ", *failure_);
  }

  std::optional<std::string> why_gone(int peer) override {
    if (!mesh_.socket(peer).has_ended()) return std::nullopt;
    // The other end may be told this through shared memory, so it must read right there too.
    return concat("the connection between ", name_in_link(mesh_, std::min(rank(), peer)), " and ",
                  name_in_link(mesh_, std::max(rank(), peer)), " has ended");
  }

  // The streams may still point at buffers, but nothing advances them again.
  void abort(const std::string& cause) override {
    if (!failure_) failure_ = cause;
    mesh_.shut_down();
  }

 private:
  class Exchange final : public Request {
   public:
    Exchange(SocketCommunicator& comm, std::string_view op) : comm_(comm), op_(op) {}
    ~Exchange() override {
      if (!is_over()) comm_.abort(concat("rank ", comm_.rank(), " gave up ", op_, " halfway"));
    }

    void add(int peer, MessageStream& stream, std::span<std::byte> bytes) {
      messages_.push_back({peer, &stream, stream.add(bytes)});
    }

    void wait() override {
      if (wait_in_slices(*this, comm_.timeout_)) return;
      fail<CommError>(op_, timeout_cause(comm_.rank(), comm_.timeout_, missing()));
    }

    bool wait_for(Seconds limit) override {
      const auto deadline = deadline_after(limit);
      while (!is_over()) {
        comm_.check_running(op_);
        comm_.advance(std::max(limit, Seconds(0)));
        limit = deadline - std::chrono::steady_clock::now();
        if (limit.count() <= 0) break;
      }
      return is_over();
    }

    std::vector<int> missing() const override {
      std::vector<int> peers;
      for (const Message& message : messages_) {
        if (!message.is_done()) peers.push_back(message.peer);
      }
      return peers;
    }

   private:
    struct Message {
      int peer;
      const MessageStream* stream;
      std::uint64_t number;

      bool is_done() const { return stream->is_done(number); }
    };

    bool is_over() {
      while (!messages_.empty() && messages_.back().is_done()) messages_.pop_back();
      return messages_.empty();
    }

    SocketCommunicator& comm_;
    std::string op_;
    std::vector<Message> messages_;
  };

  /// Waits for a socket that has messages, and gives each that is ready one turn.
  void advance(Seconds limit) {
    watched_.clear();
    busy_.clear();
    for (SocketMesh::Peer& peer : mesh_.peers()) {
      const int events = (peer.in.is_idle() ? 0 : POLLIN) | (peer.out.is_idle() ? 0 : POLLOUT);
      if (events == 0) continue;
      watched_.push_back(peer.socket->watch(events));
      busy_.push_back(&peer);
    }
    if (!poll_sockets(watched_, limit)) return;
    for (std::size_t i = 0; i < busy_.size(); ++i) {
      auto& [socket, out, in] = *busy_[i];
      const int events = watched_[i].revents;
      if (!in.is_idle() && (events & ~POLLOUT) != 0) in.advance(*socket);
      if (!out.is_idle() && (events & ~POLLIN) != 0) out.advance(*socket);
    }
  }

  SocketMesh& mesh_;
  Seconds timeout_;
  std::optional<std::string> failure_;
  std::vector<pollfd> watched_;
  std::vector<SocketMesh::Peer*> busy_;
};

}  // namespace

SocketMesh::SocketMesh(const Greeting& own, int trainer_ranks)
    : own_(own), trainer_ranks_(trainer_ranks), peers_(own.ranks), missing_(own.ranks - 1) {}

void SocketMesh::call(int peer, const Ticket& ticket, const WaitLimit& limit) {
  keep(peer, dial(ticket, own_, limit));
}

void SocketMesh::add(const Greeting& greeting, std::unique_ptr<Socket> socket) {
  if (greeting.link != own_.link || greeting.ranks != size()) return;
  if (greeting.rank > rank() && greeting.rank < size()) keep(greeting.rank, std::move(socket));
}

void SocketMesh::keep(int peer, std::unique_ptr<Socket> socket) {
  const std::lock_guard lock(mutex_);
  if (peers_[peer].socket) return;
  if (is_shut_) socket->shut_down();
  socket->peer = name_in_link(*this, peer);
  peers_[peer].socket = std::move(socket);
  if (--missing_ == 0) has_arrived_.notify_all();
}

void SocketMesh::wait_for_all(const WaitLimit& limit) {
  std::unique_lock lock(mutex_);
  while (!has_arrived_.wait_for(lock, kWaitSlice, [&] { return missing_ == 0; })) {
    for (const Peer& peer : peers_) {
      if (!peer.socket || !peer.socket->has_ended()) continue;
      fail<CommError>(kWeightSync, "the connection to ", peer.socket->peer, " has ended");
    }
    limit.check("some ranks");
  }
}

void SocketMesh::shut_down() {
  const std::lock_guard lock(mutex_);
  is_shut_ = true;
  for (const Peer& peer : peers_) {
    if (peer.socket) peer.socket->shut_down();
  }
}

void SocketMesh::use_deltas(bool is_on) {
  for (Peer& peer : peers_) {
    peer.out.use_deltas(is_on);
    peer.in.use_deltas(is_on);
  }
}

std::int64_t SocketMesh::bytes_received() const {
  std::int64_t bytes = 0;
  for (const Peer& peer : peers_) bytes += peer.in.bytes_moved();
  return bytes;
}

std::unique_ptr<Communicator> SocketMesh::make_communicator(const std::string& host,
                                                            Seconds timeout) {
  return std::make_unique<SocketCommunicator>(*this, host, timeout);
}

}  // namespace stridemesh::detail
