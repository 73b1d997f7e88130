// See Note [Weight sync] in link.h.

#include <algorithm>
#include <exception>
#include <thread>
#include <utility>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/transfer/manifest.h>
#include <stridemesh/dist/weight_sync/link.h>

namespace stridemesh {
namespace detail {
namespace {

using SyncClock = std::chrono::steady_clock;

/// The engine's ranks look at their own context this often while they wait for a version.
constexpr Seconds kInquiryTime{0.5};
/// A trainer gets so long to answer, even if the pull's time is up.
constexpr Seconds kAnswerGrace{2};
constexpr Seconds kReconnectPause{0.05};
/// A trainer that is restarting may seem to have another secret for a moment.
constexpr int kMostRefusals = 20;

std::string cause_in(std::string_view error) {
  const std::size_t end = error.starts_with('[') ? error.find("] ") : std::string_view::npos;
  return std::string(end == std::string_view::npos ? error : error.substr(end + 2));
}

/// One rank's link to a trainer.
struct TrainerLink {
  std::optional<SocketMesh> mesh;
  std::optional<Link> link;
};

}  // namespace
}  // namespace detail

using detail::concat;
using detail::Reply;
using detail::Seconds;

class Subscriber::State {
 public:
  State(const Context& context, std::string ticket, Targets targets,
        const SubscriberOptions& options)
      : context_(context),
        ticket_(std::move(ticket)),
        settings_(context, options.timeout),
        is_strict_(options.strict),
        choose_targets_(std::move(targets)) {
    settings_.checksums = options.checksums;
    settings_.ucx = options.ucx;
    together([&] {
      detail::check_seconds(op_, "timeout", settings_.timeout, false);
      if (context.rank() == 0 && ticket_.empty())
        detail::fail<ValueError>(op_, "no ticket is given");
    });
    reach({.timeout = settings_.timeout});
    op_ = "pull";
  }

  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { close(); }

  std::int64_t pull(std::optional<std::int64_t> least, std::optional<Seconds> timeout,
                    const std::function<void()>& check) {
    const detail::TraceScope span(op_);
    if (detail::fork_depth() != fork_depth_) {
      detail::fail<CommError>(op_, "this process is a forked child of the subscriber");
    }
    const bool keeps_targets = detail::agree_on_version(op_, context_, least.value_or(0), [&] {
      if (timeout) detail::check_seconds(op_, "timeout", *timeout, true);
      if (check && targets_) check();
      return targets_.has_value();
    });
    if (!keeps_targets) forget_targets();
    const Goal goal{true, least.value_or(0), timeout.value_or(settings_.timeout), check};
    reach(goal);
    return *version;
  }

  void set_targets(Targets targets) {
    choose_targets_ = std::move(targets);
    forget_targets();
  }

  void close() {
    // In a forked child, the link is still the parent's.
    if (detail::fork_depth() != fork_depth_) static_cast<void>(trainer_.release());
    trainer_.reset();
    is_planned_ = false;
  }

  std::optional<std::int64_t> version;
  bool is_whole = true;
  Listing published;
  std::map<std::string, std::int64_t> unwritten;
  std::vector<std::string> unread;
  std::int64_t bytes_received = 0;
  std::int64_t socket_bytes = 0;
  std::int64_t copies = 0;

 private:
  struct Goal {
    bool copies = false;
    std::int64_t least_version = 0;
    Seconds timeout;
    std::function<void()> check{};
    detail::SyncClock::time_point deadline = detail::deadline_after(timeout);

    Seconds time_left() const {
      return std::max<Seconds>(deadline - detail::SyncClock::now(), Seconds(0));
    }
    detail::WaitLimit limit() const {
      return {detail::deadline_after(time_left() + detail::kAnswerGrace)};
    }
  };

  void forget_targets() {
    targets_.reset();
    is_planned_ = false;
    serial_ = 0;
    version.reset();
  }

  /// Runs one step of each rank. If it fails on any, all throw. They also learn the flags.
  void together(const std::function<void()>& work) {
    std::exception_ptr error;
    // Errors of communication follow from the others, which therefore come first.
    char severity = '0';
    bool is_foreign = false;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
      is_foreign = !is_caught_as<Error>(error);
      severity = is_caught_as<CommError>(error) ? '1' : '2';
      if (trainer_ && trainer_->mesh) trainer_->mesh->shut_down();
    }
    const bool is_out_of_time = detail::SyncClock::now() >= give_up_at_;
    try {
      const std::string own{severity, has_written_ ? '1' : '0', is_out_of_time ? '1' : '0'};
      std::string most = own;
      for (const std::string& flags : all_gather_bytes(context_.state().comm(), op_, own)) {
        std::ranges::transform(most, flags, most.begin(), std::ranges::max);
      }
      if (most[1] == '1') begin_writing();
      is_out_of_time_ = most[2] == '1';
      if (most[0] == '0') return;
      agree(context_.state().comm(), op_, [&] {
        if (severity == most[0]) std::rethrow_exception(error);
      });
    } catch (const Error&) {
      // An interrupt, or the program's own exception, stays what it is.
      if (is_foreign) std::rethrow_exception(error);
      throw;
    }
  }

  template <class Kind>
  static bool is_caught_as(const std::exception_ptr& error) {
    try {
      std::rethrow_exception(error);
    } catch (const Kind&) {
      return true;
    } catch (...) {
      return false;
    }
  }

  void begin_writing() {
    has_written_ = true;
    is_whole = false;
    version.reset();
    serial_ = 0;
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    const std::string state =
        !is_whole ? "the weights are not whole, and must not be used until a pull succeeds"
        : version ? concat("the weights are whole, at version ", *version)
                  : "the weights are whole, as nothing was written";
    throw PullError(concat("[", op_, "] ", cause, "; ", state), is_whole);
  }

  void reach(const Goal& goal) {
    refusals_ = 0;
    for (bool pauses = false;;) {
      const bool was_linked = trainer_ != nullptr;
      // A link that broke while it was idle deserves a new one, however short the timeout.
      give_up_at_ = was_linked ? goal.limit().end : goal.deadline;
      has_written_ = false;
      std::optional<std::string> failure;
      try {
        if (!was_linked) connect(goal, pauses);
        failure = converse(goal);
        if (!failure) return;
      } catch (const CommError& error) {
        close();
        context_.state().supervisor().check_usable(op_);
        if (has_written_) {
          failure =
              concat(detail::cause_in(error.what()),
                     terms_.is_live ? "; the trainer has ended, or its deadline has passed" : "");
        } else if (is_out_of_time_) {
          failure = concat("no trainer has served within ", Scalar(goal.timeout.count()),
                           " s: ", detail::cause_in(error.what()));
        }
      } catch (...) {
        close();
        throw;
      }
      if (failure) refuse(*failure);
      pauses = !was_linked;
    }
  }

  /// On rank 0. Returns the ticket and the terms.
  std::string find_trainer(const Goal& goal) {
    const std::optional<detail::Ticket> ticket = detail::Ticket::is_text(ticket_)
                                                     ? detail::Ticket::parse(op_, ticket_)
                                                     : detail::Ticket::read(op_, ticket_);
    if (!ticket) detail::fail<CommError>(op_, "there is no ticket '", ticket_, "'");
    const int refusals = std::exchange(refusals_, 0);
    try {
      const detail::WaitLimit limit = goal.limit();
      return concat(ticket->text(), "\n", dial(*ticket, {}, limit)->receive_text(limit));
    } catch (const detail::WrongSecret&) {
      refusals_ = refusals + 1;
      if (refusals_ == detail::kMostRefusals) give_up_at_ = {};
      throw;
    }
  }

  void connect(const Goal& goal, bool pauses) {
    detail::Communicator& comm = context_.state().comm();
    std::string found;
    together([&] {
      if (pauses) std::this_thread::sleep_for(detail::kReconnectPause);
      detail::poll_interrupt();
      if (context_.rank() != 0) return;
      const detail::Token name = detail::random_token();
      found = std::string(name.begin(), name.end()) + find_trainer(goal);
    });
    found = broadcast_bytes(comm, op_, 0, found);

    detail::Greeting own;
    std::copy_n(found.begin(), own.link.size(), own.link.begin());
    const std::string_view texts = std::string_view(found).substr(own.link.size());
    const detail::Token secret =
        detail::Ticket::parse(op_, texts.substr(0, texts.find('\n'))).secret;
    const detail::Terms terms = detail::Terms::read(texts.substr(texts.find('\n') + 1));
    if (terms.publisher != terms_.publisher) serial_ = edition_ = 0;
    terms_ = terms;
    const auto first = static_cast<int>(terms.addresses.size());
    own.rank = first + context_.rank();
    own.ranks = first + context_.world_size();
    if (own.ranks > detail::kMostLinkedRanks) {
      detail::fail<ValueError>(op_, "the two jobs have ", own.ranks, " ranks, and the limit is ",
                               detail::kMostLinkedRanks);
    }
    trainer_ = std::make_unique<detail::TrainerLink>();
    detail::SocketMesh& mesh = trainer_->mesh.emplace(own, first);

    // Until all have called, a rank listens on the address by which it reaches the trainer.
    std::optional<detail::Listener> listener;
    detail::SocketAddress address;
    together([&] {
      for (int rank = 0; rank < first; ++rank) {
        mesh.call(rank, {secret, terms.addresses[rank]}, goal.limit());
      }
      if (own.rank + 1 == own.ranks) return;
      auto socket = detail::Socket::listen({mesh.socket(0).local_address().host});
      address = socket->local_address();
      listener.emplace(std::move(socket), secret, std::bind_front(&detail::SocketMesh::add, &mesh));
    });
    const std::vector<detail::SocketAddress> addresses = detail::read_addresses(
        detail::join(all_gather_bytes(comm, op_, detail::write_addresses({address})), ""));
    together([&] {
      const detail::WaitLimit limit = mesh.limit(settings_.timeout);
      for (int rank = 0; rank < context_.rank(); ++rank) {
        mesh.call(first + rank, {secret, addresses[rank]}, limit);
      }
      mesh.wait_for_all(limit);
      listener.reset();
      trainer_->link.emplace(mesh, terms_, settings_);
    });
  }

  Reply inquire(const Goal& goal, bool is_retry) {
    const detail::Socket& trainer = trainer_->mesh->socket(0);
    const Seconds left = goal.time_left();
    if (context_.rank() == 0) {
      const auto wait =
          static_cast<std::int64_t>(std::min(left, detail::kInquiryTime).count() * 1e6);
      const detail::Inquiry inquiry{
          edition_, is_planned_, serial_, goal.least_version, wait, left > detail::kInquiryTime,
          is_retry};
      trainer.send_text(inquiry.write(), goal.limit());
    }
    return Reply::read(trainer.receive_text(goal.limit()));
  }

  /// Returns why it failed, if the link is still good.
  std::optional<std::string> converse(Goal goal) {
    for (bool is_retry = false;;) {
      if (edition_ != 0 && !targets_) together([&] { choose_targets(); });
      Reply reply;
      bool has_lasted = false;
      together([&] {
        reply = inquire(goal, is_retry);
        if (reply.kind == Reply::Kind::plan) plan();
        if (reply.kind == Reply::Kind::copy) has_lasted = copy(goal);
        if (reply.kind == Reply::Kind::nothing) give_up_at_ = goal.deadline;
      });
      if (reply.kind == Reply::Kind::listing) take_listing(reply);
      if (reply.kind == Reply::Kind::plan && !goal.copies) return std::nullopt;
      if (reply.kind == Reply::Kind::up_to_date && version) return std::nullopt;
      if (reply.kind == Reply::Kind::nothing && is_out_of_time_) return no_version(goal, reply);
      if (reply.kind != Reply::Kind::copy) continue;
      if (has_lasted) {
        record_version(reply);
        return std::nullopt;
      }
      if (terms_.is_live)
        return concat("the trainer's deadline for version ", reply.version, " passed");
      // Half of the weights are new, so a short timeout is no reason to stop.
      if (!std::exchange(is_retry, true)) {
        goal.deadline = std::max(goal.deadline, detail::deadline_after(settings_.timeout));
      } else if (detail::broadcast_bytes(context_.state().comm(), op_, 0,
                                         goal.time_left().count() > 0 ? "" : "late") == "late") {
        return "the trainer kept overwriting the snapshot that was being read; give it more "
               "snapshots";
      }
    }
  }

  std::string no_version(const Goal& goal, const Reply& reply) const {
    const bool is_withdrawn = terms_.is_live && reply.version >= goal.least_version;
    return concat("no version",
                  goal.least_version > 0 ? concat(" from ", goal.least_version, " on") : "",
                  " came within ", Scalar(goal.timeout.count()), " s: the trainer ",
                  reply.serial == 0 ? "has published none"
                  : is_withdrawn    ? concat("no longer serves version ", reply.version)
                                    : concat("is at version ", reply.version));
  }

  void take_listing(const Reply& reply) {
    if (reply.listing != listing_bytes_) {
      published = detail::read_listing(reply.listing);
      listing_bytes_ = reply.listing;
      targets_.reset();
    }
    edition_ = reply.edition;
    is_planned_ = false;
  }

  void choose_targets() {
    const TransferSide side = choose_targets_ ? choose_targets_(published) : TransferSide();
    const TransferSide none;
    std::array<std::vector<const detail::TransferEntry*>, 2> held;
    detail::write_manifest(op_, context_, {&none, &side}, held);
    targets_.emplace();
    for (const detail::TransferEntry* entry : held[detail::kTarget]) targets_->push_back(*entry);
    serial_ = 0;
  }

  void plan() {
    detail::Link& link = *trainer_->link;
    if (!targets_) detail::fail<CommError>(op_, "the trainer plans before it has sent its listing");
    const auto explained = [&](const Error& error) {
      const std::string cause = detail::cause_in(error.what());
      const bool names_rank =
          cause.find("rank ") != std::string::npos && !cause.starts_with("no rank");
      return concat("[", op_, "] ", cause,
                    names_rank ? concat(" (the trainer's ranks come first, and the engine's from ",
                                        terms_.addresses.size(), " on)")
                               : "");
    };
    try {
      link.plan(*targets_, is_strict_);
    } catch (const ValueError& error) {
      throw ValueError(explained(error));
    } catch (const TypeError& error) {
      throw TypeError(explained(error));
    }
    unwritten = link.transfer()->unwritten();
    unread = link.transfer()->unread();
    bytes_received = link.transfer()->bytes_received();
    is_planned_ = true;
  }

  /// Returns whether the lease has lasted.
  bool copy(const Goal& goal) {
    const detail::SocketMesh& mesh = *trainer_->mesh;
    if (goal.check) goal.check();
    begin_writing();
    ++copies;
    const std::int64_t before = mesh.bytes_received();
    const std::string failure = trainer_->link->copy(nullptr);
    socket_bytes = mesh.bytes_received() - before;
    const detail::WaitLimit limit = mesh.limit(settings_.timeout);
    mesh.socket(0).send_text("", limit);
    const bool has_lasted = mesh.socket(0).receive_text(limit, 1) == "1";
    if (has_lasted && !failure.empty()) throw CommError(failure);
    return has_lasted;
  }

  void record_version(const Reply& reply) {
    is_whole = true;
    version = reply.version;
    serial_ = reply.serial;
    for (const detail::TransferEntry& target : *targets_) {
      if (!target.history) continue;
      const detail::HistoryRef history = history_of(target, unwritten.contains(target.name));
      const detail::Distribution& layout = detail::DistAccess::layout(*target.attr);
      detail::Origin(op_, layout.mesh)
          .add_hash(terms_.publisher ^ reply.serial)
          .add_hash(std::hash<std::string>()(target.name))
          .record_write(history, layout, 0, true);
    }
  }

  Context context_;
  std::string op_ = "Subscriber";
  std::string ticket_;
  detail::LinkSettings settings_;
  bool is_strict_;
  int fork_depth_ = detail::fork_depth();
  Targets choose_targets_;
  std::optional<std::vector<detail::TransferEntry>> targets_;

  std::unique_ptr<detail::TrainerLink> trainer_;
  detail::Terms terms_;
  std::string listing_bytes_;
  std::int64_t edition_ = 0;
  std::int64_t serial_ = 0;
  bool is_planned_ = false;

  // Of the current try. After together(), the flags are equal on all ranks.
  detail::SyncClock::time_point give_up_at_;
  bool is_out_of_time_ = false;
  bool has_written_ = false;
  int refusals_ = 0;
};

Subscriber::Subscriber(const Context& context, const std::string& ticket, Targets targets,
                       const SubscriberOptions& options)
    : state_(std::make_shared<State>(context, ticket, std::move(targets), options)) {}

Subscriber::Subscriber(const Context& context, const std::string& ticket,
                       const TransferSide& targets, const SubscriberOptions& options)
    : Subscriber(
          context, ticket, [targets](const Listing&) { return targets; }, options) {}

std::int64_t Subscriber::pull(std::optional<std::int64_t> version, std::optional<Seconds> timeout,
                              const std::function<void()>& check) {
  return state_->pull(version, timeout, check);
}

void Subscriber::set_targets(Targets targets) { state_->set_targets(std::move(targets)); }
void Subscriber::set_targets(const TransferSide& targets) {
  set_targets([targets](const Listing&) { return targets; });
}

std::optional<std::int64_t> Subscriber::version() const { return state_->version; }
bool Subscriber::is_whole() const { return state_->is_whole; }
const Listing& Subscriber::published() const { return state_->published; }
const std::map<std::string, std::int64_t>& Subscriber::unwritten() const {
  return state_->unwritten;
}
const std::vector<std::string>& Subscriber::unread() const { return state_->unread; }
std::int64_t Subscriber::bytes_received() const { return state_->bytes_received; }
std::int64_t Subscriber::socket_bytes() const { return state_->socket_bytes; }
std::int64_t Subscriber::copies() const { return state_->copies; }
void Subscriber::close() { state_->close(); }

}  // namespace stridemesh
