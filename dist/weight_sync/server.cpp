// See Note [Weight sync] in link.h.

#include <algorithm>
#include <list>
#include <utility>

#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/transport/host_collectives.h>
#include <stridemesh/dist/weight_sync/server.h>

namespace stridemesh::detail {
namespace {

constexpr std::size_t kMostEngines = 1024;

}  // namespace

/// Serves one engine, until its link breaks.
class Server::Session {
 public:
  Session(const Server& server, const Greeting& own)
      : server_(server),
        shelf_(server.shelf_),
        link_name_(own.link),
        mesh_(std::in_place, own, std::ssize(server.terms_.addresses)),
        thread_([this] { run(); }) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() {
    stop();
    thread_.join();
  }

  const Token& link_name() const { return link_name_; }
  bool has_ended() const { return has_ended_; }

  void add(const Greeting& greeting, std::unique_ptr<Socket> socket) {
    const std::lock_guard lock(mutex_);
    if (mesh_) mesh_->add(greeting, std::move(socket));
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    if (mesh_) mesh_->shut_down();
    if (supervisor_ != nullptr) supervisor_->cancel();
  }

 private:
  WaitLimit limit() const { return mesh_->limit(server_.settings_.timeout); }

  void set_supervisor(Supervisor* supervisor) {
    const std::lock_guard lock(mutex_);
    supervisor_ = supervisor;
  }

  void run() {
    ignore_interrupts_on_this_thread();
    use_own_pool_on_this_thread();
    engine_.stop = [this] { stop(); };
    try {
      shelf_.enter(engine_);
      serve();
    } catch (const std::exception& error) {
      // The trainer goes on. The engine hears that the link has ended.
      if (is_tracing()) trace_instant(TraceKind::op, "engine left", error.what());
    }
    stop();
    set_supervisor(nullptr);
    link_.reset();
    // What was queued on a device may still read the weights.
    failure_of(kWeightSync, [&] { synchronize_all(devices_); });
    shelf_.leave(engine_);
    offer_.reset();
    sources_ = {};
    while (!guards_.empty()) guards_.pop_back();
    streams_.clear();
    const std::lock_guard lock(mutex_);
    mesh_.reset();
    has_ended_ = true;
  }

  void use_own_stream(Device device) {
    if (device.is_cpu() || std::ranges::count(devices_, device) > 0) return;
    streams_.push_back(backend_of(kWeightSync, device).create_stream(device.index));
    guards_.emplace_back(device, streams_.back().get());
    devices_.push_back(device);
  }

  void serve() {
    SocketMesh& mesh = *mesh_;
    for (int rank = 0; rank < mesh.rank(); ++rank) {
      mesh.call(rank, {server_.secret_, server_.terms_.addresses[rank]}, limit());
    }
    mesh.wait_for_all(limit());
    use_own_stream(server_.settings_.device);
    link_.emplace(mesh, server_.terms_, server_.settings_);
    set_supervisor(&link_->context().state().supervisor());
    while (true) {
      const Reply reply = mesh.rank() == 0 ? decide() : Reply::read(next_text(0));
      if (reply.kind == Reply::Kind::plan) plan(reply.edition);
      if (reply.kind == Reply::Kind::copy) copy(reply.serial);
    }
  }

  /// Sleeps for as long as the engine is idle.
  std::string next_text(int peer) const {
    const Socket& socket = mesh_->socket(peer);
    std::vector<pollfd> watched{socket.watch(POLLIN)};
    for (int rank = 1; mesh_->rank() == 0 && rank < mesh_->size(); ++rank) {
      watched.push_back(mesh_->socket(rank).watch(POLLRDHUP));
    }
    while (!poll_sockets(watched, Seconds(-1))) {
    }
    if (watched.front().revents == 0) fail<CommError>(kWeightSync, "a rank has ended");
    return socket.receive_text(limit(), kLongestRequest);
  }

  void tell(int first_rank, std::string_view text) const {
    for (int rank = first_rank; rank < mesh_->size(); ++rank) {
      mesh_->socket(rank).send_text(text, limit());
    }
  }

  Reply decide() {
    Reply reply = shelf_.answer(engine_, Inquiry::read(next_text(mesh_->trainer_ranks())));
    const bool needs_all = reply.kind == Reply::Kind::plan || reply.kind == Reply::Kind::copy;
    tell(needs_all ? 1 : mesh_->trainer_ranks(), reply.write());
    return reply;
  }

  void plan(std::int64_t number) {
    const std::shared_ptr<const Edition> edition = shelf_.edition(number);
    if (!edition) fail<CommError>(kWeightSync, "the sources have changed meanwhile");
    std::vector<TransferEntry> entries = edition->entries;
    sources_.clear();
    for (TransferEntry& entry : entries) {
      use_own_stream(entry.local.device());
      entry.local = sources_.emplace_back(stand_in_for(entry.local));
    }
    link_->plan(std::move(entries), false);
    edition_ = number;
  }

  void copy(std::int64_t serial) {
    offer_ = shelf_.begin_reading(engine_, serial);
    const std::string failure = link_->copy([&] {
      if (!offer_ || offer_->edition->number != edition_) {
        fail<Error>(kWeightSync, "the trainer has moved on");
      }
      for (std::size_t i = 0; i < sources_.size(); ++i) point_at(sources_[i], offer_->addresses[i]);
    });
    shelf_.end_reading(engine_);
    offer_.reset();
    if (mesh_->rank() != 0) return mesh_->socket(0).send_text("", limit());
    for (int rank = 1; rank < mesh_->size(); ++rank) mesh_->socket(rank).receive_text(limit(), 0);
    const bool has_lasted = shelf_.has_lease(engine_);
    tell(mesh_->trainer_ranks(), has_lasted ? "1" : "0");
    shelf_.end_lease(engine_, has_lasted && failure.empty());
  }

  const Server& server_;
  Shelf& shelf_;
  const Token link_name_;
  Shelf::Engine engine_;

  std::mutex mutex_;  // For other threads' use of the next two.
  std::optional<SocketMesh> mesh_;
  Supervisor* supervisor_ = nullptr;

  std::vector<Device> devices_;
  std::vector<Handle> streams_;
  std::list<StreamGuard> guards_;
  std::optional<Link> link_;
  std::int64_t edition_ = 0;
  std::vector<DenseTensor> sources_;  // Stand-ins.
  std::shared_ptr<const Offer> offer_;

  std::atomic<bool> has_ended_ = false;
  std::thread thread_;
};

Server::Server(std::unique_ptr<Socket> socket, const Token& secret, int rank, Terms terms,
               LinkSettings settings, Shelf& shelf)
    : secret_(secret),
      rank_(rank),
      terms_(std::move(terms)),
      settings_(std::move(settings)),
      shelf_(shelf) {
  listener_.emplace(std::move(socket), secret, std::bind_front(&Server::admit, this));
}

Server::~Server() {
  listener_.reset();
  for (Session& session : sessions_) session.stop();
  shelf_.close();
}

void Server::admit(const Greeting& greeting, std::unique_ptr<Socket> socket) {
  if (greeting.ranks == 0) return socket->send_text(terms_.write(), {deadline_after(Seconds(1))});
  if (greeting.ranks <= std::ssize(terms_.addresses) || greeting.ranks > kMostLinkedRanks) return;
  sessions_.remove_if([&](const Session& session) {
    if (!session.has_ended()) return false;
    ended_links_.push_back(session.link_name());
    if (ended_links_.size() > kMostEngines) ended_links_.pop_front();
    return true;
  });
  auto session = std::ranges::find(sessions_, greeting.link, &Session::link_name);
  if (session == sessions_.end()) {
    // A rank may call after the others have given the link up.
    if (sessions_.size() == kMostEngines || std::ranges::count(ended_links_, greeting.link) > 0)
      return;
    session = sessions_.emplace(session, *this, Greeting{greeting.link, rank_, greeting.ranks});
  }
  session->add(greeting, std::move(socket));
}

}  // namespace stridemesh::detail
