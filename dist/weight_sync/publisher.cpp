// See Note [Weight sync] in link.h.

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <utility>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/weight_sync/publisher.h>
#include <stridemesh/dist/weight_sync/server.h>

namespace stridemesh {
namespace detail {
namespace {

/// What all ranks must give alike.
std::string describe_publisher(const PublisherOptions& options) {
  return concat("(live ", options.live, ", snapshots ", options.snapshots, ", rules ",
                options.quantize.size(), ", deltas ", options.deltas, ")");
}

void check_publisher(std::string_view op, const Context& context, const PublisherOptions& options) {
  check_seconds(op, "deadline", options.deadline, true);
  if (options.timeout) check_seconds(op, "timeout", *options.timeout, false);
  if (options.snapshots < 1) {
    fail<ValueError>(op, "snapshots must be 1 or more, but it is ", options.snapshots);
  }
  if (options.cuda_ipc && !options.live) fail<ValueError>(op, "cuda_ipc needs live");
  if (options.deltas && options.ucx) fail<ValueError>(op, "deltas does not go with ucx");
  if (options.address.empty() && !context.state().hosts.is_single()) {
    fail<ValueError>(op, "the ranks are on several hosts, so loopback will not do; name the ",
                     "network interface to listen on, as in address='eth0'");
  }
}

/// A trainer that is silent for so long serves no engine either, so it may be replaced.
constexpr Seconds kPredecessorGrace{2};

/// The file outlives a trainer that is killed, so only an answer with its secret shows one running.
void check_ticket_is_free(std::string_view op, const std::string& path) {
  std::optional<Ticket> found;
  try {
    found = Ticket::read(op, path);
    if (!found) return;
    dial(*found, {}, {deadline_after(kPredecessorGrace)});
  } catch (const Error&) {
    return;
  }
  fail<ValueError>(op, "the ticket '", path, "' belongs to a Publisher that is still running, on ",
                   found->address, "; close that one, or name another path");
}

/// All that a forked child must leave alone.
struct Serving {
  Shelf shelf;
  std::optional<Server> server;
};

}  // namespace
}  // namespace detail

using detail::concat;
using detail::Seconds;
using detail::Shelf;

class Publisher::State {
 public:
  State(const Context& context, const TransferSide& sources, const PublisherOptions& options)
      : context_(context), options_(options), sources_(sources) {
    constexpr std::string_view kOp = "Publisher";
    const std::string own = detail::describe_publisher(options);
    const std::string first = broadcast_bytes(comm(), kOp, 0, own);
    agree(comm(), kOp, [&] {
      detail::check_publisher(kOp, context, options);
      if (own == first) return;
      detail::fail<ValueError>(kOp, "all ranks need the same options, but rank 0 has ", first,
                               " and rank ", context.rank(), " has ", own);
    });
    plan(kOp);
    listen(kOp);
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { close(); }

  int publish(std::optional<std::int64_t> asked, const std::function<void()>& check) {
    constexpr std::string_view kOp = "publish";
    const detail::TraceScope span(kOp);
    auto offer = std::make_shared<detail::Offer>();
    offer->version = asked.value_or(version.value_or(-1) + 1);
    if (!agree_on(kOp, offer->version, check)) plan(kOp);
    are_sources_new_ = false;
    offer->serial = ++serial_;
    const int slot = claim_slot(kOp);
    offer->memory = snapshots_[slot].memory;
    Shelf& shelf = serving_->shelf;
    const std::shared_ptr<void> withdrawal(nullptr, [&](void*) {
      if (!options_.live) return;
      shelf.withdraw();
      if (!options_.quantize.empty()) snapshots_.clear();
    });
    capture_->begin_fill(*offer);
    agree(comm(), kOp, [&] {
      capture_->finish_fill(kOp);
      shelf.put(slot, offer);
    });
    if (context_.rank() == 0) shelf.announce(slot, offer);
    version = offer->version;
    if (!options_.live) return 0;
    return wait(
        kOp, options_.deadline, [](const Shelf::Counts& counts) { return counts.awaited == 0; },
        [&](const Shelf::Counts&) { return shelf.pass_deadline(); });
  }

  void set_sources(const TransferSide& sources) {
    sources_ = sources;
    are_sources_new_ = true;
  }

  /// Rank 0 waits until `is_enough`, and all return its `result`.
  int wait(std::string_view op, std::optional<Seconds> timeout,
           const std::function<bool(const Shelf::Counts&)>& is_enough,
           const std::function<int(const Shelf::Counts&)>& result) {
    const Seconds limit = timeout.value_or(options_.timeout.value_or(context_.options().timeout));
    const auto deadline = detail::deadline_after(limit);
    const auto wait_a_while = [&]() -> std::string {
      // The other ranks must hear from this one before their context times out.
      const auto pause =
          detail::deadline_after(std::min(context_.options().timeout / 4, Seconds(0.5)));
      do {
        const Seconds left = deadline - std::chrono::steady_clock::now();
        const Shelf::Counts counts =
            serving_->shelf.wait(std::clamp(left, Seconds(0), detail::kWaitSlice), is_enough);
        if (is_enough(counts) || left.count() <= 0) return concat(result(counts));
        poll_interrupt();
      } while (std::chrono::steady_clock::now() < pause);
      return "";
    };
    std::string heard;
    while (heard.empty()) {
      const std::string own = context_.rank() == 0 ? wait_a_while() : "";
      heard = broadcast_bytes(comm(), op, 0, own);
    }
    return std::stoi(heard);
  }

  void check_wait(std::string_view op, std::optional<Seconds> timeout) {
    agree(comm(), op, [&] {
      check_open(op);
      if (timeout) detail::check_seconds(op, "timeout", *timeout, true);
    });
  }

  bool is_live() const { return options_.live; }

  std::int64_t snapshot_bytes() const {
    std::int64_t bytes = 0;
    for (const Snapshot& snapshot : snapshots_) {
      for (const Storage& storage : snapshot.memory) bytes += storage.nbytes();
    }
    return bytes;
  }

  void close() {
    if (detail::fork_depth() != fork_depth_) static_cast<void>(serving_.release());
    if (serving_ && !ticket_path_.empty()) {
      // A later trainer may have put its own there.
      detail::failure_of("close", [&] {
        const std::optional<detail::Ticket> found = detail::Ticket::read("close", ticket_path_);
        if (found && found->text() == ticket) std::filesystem::remove(ticket_path_);
      });
    }
    serving_.reset();
    snapshots_.clear();
    capture_.reset();
    sources_ = TransferSide();
  }

  std::string ticket;
  std::optional<std::int64_t> version;

 private:
  struct Snapshot {
    std::int64_t edition = 0;
    std::vector<Storage> memory;
  };

  detail::Communicator& comm() const { return context_.state().comm(); }

  void check_open(std::string_view op) const {
    if (detail::fork_depth() != fork_depth_) {
      detail::fail<CommError>(op, "this process is a forked child of the publisher");
    }
    if (!serving_) detail::fail<ValueError>(op, "the publisher is closed");
  }

  /// The other ranks are waiting for this one.
  void poll_interrupt() const {
    try {
      detail::poll_interrupt();
    } catch (...) {
      if (context_.world_size() > 1) comm().abort(detail::interrupt_cause(context_.rank()));
      throw;
    }
  }

  void plan(std::string_view op) {
    capture_ = std::make_unique<detail::Capture>(op, context_, sources_, options_.quantize,
                                                 options_.live, ++editions_);
    serving_->shelf.add_edition(capture_->edition());
  }

  void listen(std::string_view op) {
    detail::LinkSettings settings(context_, options_.timeout);
    settings.checksums = options_.checksums;
    settings.ucx = options_.ucx;
    settings.nccl = options_.nccl.value_or(options_.live);
    settings.cuda_ipc = options_.cuda_ipc;
    const bool is_first = context_.rank() == 0;
    const bool reuses =
        broadcast_bytes(comm(), op, 0, detail::Ticket::is_text(options_.ticket) ? "1" : "") == "1";
    std::string text;
    agree(comm(), op, [&] {
      if (!is_first) return;
      if (!reuses && !options_.ticket.empty()) detail::check_ticket_is_free(op, options_.ticket);
      text = reuses ? detail::Ticket::parse(op, options_.ticket).text()
                    : detail::Ticket{detail::random_token(), {"127.0.0.1"}}.text();
    });
    detail::Ticket own = detail::Ticket::parse(op, broadcast_bytes(comm(), op, 0, text));
    if (!options_.address.empty() && !(reuses && is_first)) own.address.host = options_.address;
    if (!is_first) own.address.port = 0;
    std::unique_ptr<detail::Socket> socket;
    agree(comm(), op, [&] {
      socket =
          detail::Socket::listen({detail::numeric_host(op, own.address.host), own.address.port});
    });

    detail::Terms terms;
    std::memcpy(&terms.publisher, detail::random_token().data(), sizeof terms.publisher);
    terms.addresses = detail::read_addresses(detail::join(
        all_gather_bytes(comm(), op, detail::write_addresses({socket->local_address()})), ""));
    terms.staging_bytes = std::min(context_.options().staging_bytes, std::int64_t{1} << 32);
    terms.is_live = options_.live;
    terms.deltas = options_.deltas;
    own.address = terms.addresses.front();
    ticket = own.text();
    agree(comm(), op, [&] {
      serving_->server.emplace(std::move(socket), own.secret, context_.rank(), terms, settings,
                               serving_->shelf);
      if (!is_first || reuses || options_.ticket.empty()) return;
      ticket_path_ = std::filesystem::absolute(options_.ticket);
      own.write(op, ticket_path_);
    });
  }

  /// Returns whether the plan still holds on all ranks.
  bool agree_on(std::string_view op, std::int64_t number, const std::function<void()>& check) {
    return detail::agree_on_version(op, context_, number, [&] {
      check_open(op);
      if (number < 0 || number == INT64_MAX || number <= version.value_or(-1)) {
        detail::fail<ValueError>(op, "the version must be ",
                                 version ? concat("above the last, ", *version) : "0 or more",
                                 ", but it is ", number);
      }
      if (check) check();
      return capture_->follow(op, sources_, are_sources_new_);
    });
  }

  /// Returns a slot that no engine has a lease on, and that has memory.
  int claim_slot(std::string_view op) {
    Shelf& shelf = serving_->shelf;
    for (int slots = options_.live ? 1 : options_.snapshots;;) {
      const std::string choice = context_.rank() == 0 ? concat(shelf.vacate(slots)) : "";
      const int slot = std::stoi(broadcast_bytes(comm(), op, 0, choice));
      shelf.put(slot, nullptr);
      if (slot == std::ssize(snapshots_)) snapshots_.emplace_back();
      if (snapshots_[slot].edition == capture_->edition()->number) return slot;
      snapshots_[slot] = {};
      const std::string failure =
          detail::failure_of(op, [&] { snapshots_[slot].memory = capture_->allocate(); });
      if (detail::join(all_gather_bytes(comm(), op, failure), "").empty()) {
        snapshots_[slot].edition = capture_->edition()->number;
        return slot;
      }
      snapshots_[slot] = {};
      if (slot == 0 || slot + 1 < std::ssize(snapshots_)) throw_first_failure(comm(), op, failure);
      // With no room for one more snapshot, an engine loses its own.
      snapshots_.pop_back();
      slots = slot;
    }
  }

  Context context_;
  PublisherOptions options_;
  TransferSide sources_;
  bool are_sources_new_ = false;
  int fork_depth_ = detail::fork_depth();
  std::filesystem::path ticket_path_;
  std::int64_t editions_ = 0;
  std::int64_t serial_ = 0;
  std::unique_ptr<detail::Capture> capture_;
  std::vector<Snapshot> snapshots_;  // By slot.
  std::unique_ptr<detail::Serving> serving_ = std::make_unique<detail::Serving>();
};

Publisher::Publisher(const Context& context, const TransferSide& sources,
                     const PublisherOptions& options)
    : state_(std::make_shared<State>(context, sources, options)) {}

int Publisher::publish(std::optional<std::int64_t> version, const std::function<void()>& check) {
  return state_->publish(version, check);
}

void Publisher::set_sources(const TransferSide& sources) { state_->set_sources(sources); }

int Publisher::wait_for_engines(int count, std::optional<Seconds> timeout) {
  state_->check_wait("wait_for_engines", timeout);
  return state_->wait(
      "wait_for_engines", timeout,
      [&](const Shelf::Counts& counts) { return counts.connected >= count; },
      &Shelf::Counts::connected);
}

int Publisher::wait_for_pulls(std::optional<Seconds> timeout) {
  state_->check_wait("wait_for_pulls", timeout);
  // Live weights can no longer be pulled.
  return state_->wait(
      "wait_for_pulls", state_->is_live() ? Seconds(0) : timeout,
      [](const Shelf::Counts& counts) { return counts.behind == 0; }, &Shelf::Counts::behind);
}

const std::string& Publisher::ticket() const { return state_->ticket; }
std::optional<std::int64_t> Publisher::version() const { return state_->version; }
std::int64_t Publisher::snapshot_bytes() const { return state_->snapshot_bytes(); }
void Publisher::close() { state_->close(); }

}  // namespace stridemesh
