#include <algorithm>
#include <new>
#include <utility>

#include <boost/container/small_vector.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/sync/supervisor.h>

namespace stridemesh::detail {
namespace {

/// How long before its deadline a mismatch check asks who has arrived.
constexpr Seconds kPollTime{2};

/// In a catch block: the error as the cause that other ranks will be told.
std::string cause_of_error(int rank, std::string_view op) {
  const std::string prefix = concat("[", op, "] ");
  const auto text_of = [&](const std::exception& error) {
    const std::string_view text = error.what();
    return std::string(text.substr(text.starts_with(prefix) ? prefix.size() : 0));
  };
  try {
    throw;
  } catch (const CommError& error) {
    return text_of(error);
  } catch (const std::bad_alloc&) {
    return concat("rank ", rank, " ran out of memory in ", op);
  } catch (const std::exception& error) {
    return concat("rank ", rank, " failed in ", op, ": ", text_of(error));
  } catch (...) {
    return concat("rank ", rank, " failed in ", op);
  }
}

std::string two_threads_cause(int rank) {
  return concat("rank ", rank,
                " used one context from two threads at once; give each thread a "
                "context of its own, or let them take turns in one order on all ranks");
}

}  // namespace

void trace_message(std::string_view name, std::string_view direction, int peer, std::size_t bytes) {
  if (!is_tracing()) return;
  trace_instant(TraceKind::message, name, concat(bytes, " bytes ", direction, " rank ", peer));
}

class Supervisor::Watched final : public Request {
 public:
  Watched(Supervisor& supervisor, std::string_view op, Device device, std::span<const Send> sends,
          std::span<const Receive> receives)
      : supervisor_(supervisor), op_(op) {
    for (const Send& send : sends) targets_.push_back(send.peer);
    for (const Receive& receive : receives) sources_.push_back(receive.peer);
    request_ = supervisor.back_end_->start_exchange(op, device, sends, receives);
  }

  void wait() override {
    if (!request_) return;
    const TraceScope span(TraceKind::message, "wait");
    supervisor_.finish({op_}, *request_, {targets_.data(), targets_.size()},
                       {sources_.data(), sources_.size()});
    request_.reset();
  }

 private:
  Supervisor& supervisor_;
  std::string op_;
  boost::container::small_vector<int, 8> targets_;
  boost::container::small_vector<int, 8> sources_;
  std::unique_ptr<Request> request_;
};

Supervisor::Supervisor(std::unique_ptr<Communicator> back_end, Seconds timeout, bool fingerprints)
    : Communicator(back_end->endpoint()),
      back_end_(std::move(back_end)),
      timeout_(timeout),
      slice_(std::min(kWaitSlice, timeout / 10)),
      fingerprints_(fingerprints),
      rank_sets_(rank(), size()),
      notices_(*back_end_),
      tallies_(size()) {}

// Peers that still wait would otherwise hear only that this rank has gone.
Supervisor::~Supervisor() {
  if (kernel_error_.empty()) return;
  try {
    close(concat("rank ", rank(), " has already finished; earlier, ", kernel_error_), {});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they then hear no cause.
  }
}

std::unique_ptr<Request> Supervisor::start_exchange(std::string_view op, Device device,
                                                    std::span<const Send> sends,
                                                    std::span<const Receive> receives) {
  check_usable(op);
  if (size() > 1) check_not_inherited(op);
  if (is_tracing()) {
    for (const auto& [peer, data, bytes] : sends) trace_message("send", "to", peer, bytes);
    for (const auto& [peer, data, bytes] : receives) trace_message("receive", "from", peer, bytes);
  }
  try {
    return std::make_unique<Watched>(*this, op, device, sends, receives);
  } catch (...) {
    abort_and_rethrow(op);
  }
}

void Supervisor::run_collective(std::string_view op, const CollectiveCall& call) {
  check_usable(op);
  if (size() > 1) check_not_inherited(op);
  const TraceScope span(TraceKind::message, "collective", [&] {
    return concat(call.count, " elements of ", call.dtype, " on ", name_ranks(call.ranks));
  });
  try {
    back_end_->run_collective(op, call);
  } catch (...) {
    abort_and_rethrow(op);
  }
}

void Supervisor::swap(const CheckInProgress& check, Send send, Receive receive) {
  check_usable(check.op);
  check_not_inherited(check.op);
  std::unique_ptr<Request> request;
  try {
    request = back_end_->start_exchange(check.op, Device::cpu(), {&send, 1}, {&receive, 1});
  } catch (...) {
    abort_and_rethrow(check.op);
  }
  finish(check, *request, {&send.peer, 1}, {&receive.peer, 1});
}

void Supervisor::finish(const CheckInProgress& check, Request& request,
                        std::span<const int> targets, std::span<const int> sources) {
  check_usable(check.op);
  try {
    if (!request.wait_for(slice_)) wait_long(check, request);
    for (const int peer : targets) ++tallies_[peer].delivered;
    for (const int peer : sources) ++tallies_[peer].received;
    check_senders(check, sources);
  } catch (...) {
    abort_and_rethrow(check.op);
  }
}

void Supervisor::check_interrupt(std::string_view op) {
  try {
    poll_interrupt();
  } catch (...) {
    abort(interrupt_cause(rank()));
    throw;
  }
  if (cancelled_) give_up(op, interrupt_cause(rank()));
  if (is_contended_) give_up(op, two_threads_cause(rank()));
}

// The peer that a mismatch check waits for may itself be held up by another, hence the poll.
void Supervisor::wait_long(const CheckInProgress& check, Request& request) {
  const auto deadline = deadline_after(timeout_ - slice_);
  const auto poll_time = deadline_after(std::max(timeout_ / 2, timeout_ - kPollTime) - slice_);
  bool has_called = check.ranks.empty();
  do {
    check_interrupt(check.op);
    notices_.read(check.op, check.mismatch_check);
    // What a peer sent before its note has arrived by now.
    if (!notices_.failures().empty() && request.wait_for(slice_)) return;
    for (const int peer : request.missing()) {
      const auto failed = notices_.failures().find(peer);
      if (failed != notices_.failures().end()) give_up(check.op, failed->second.cause);
    }

    const auto now = std::chrono::steady_clock::now();
    if (now >= deadline) {
      const std::vector<int> absent = notices_.absent_from(check.mismatch_check);
      give_up(check.op, timeout_cause(rank(), timeout_, absent.empty() ? request.missing() : absent,
                                      notices_.whereabouts(check.mismatch_check)));
    }
    if (now >= poll_time && !std::exchange(has_called, true)) {
      notices_.poll_ranks(check.mismatch_check, check.ranks);
    }
  } while (!request.wait_for(slice_));
}

void Supervisor::abort_and_rethrow(std::string_view op) {
  try {
    throw;
  } catch (const CommError&) {
    if (broken_) throw;
    // A back end sees only that a peer has gone. The peer may have said why.
    notices_.read(op, 0);
    if (!notices_.failures().empty()) give_up(op, notices_.failures().begin()->second.cause);
    abort(cause_of_error(rank(), op));
    throw;
  } catch (...) {
    abort(cause_of_error(rank(), op));
    throw;
  }
}

// A late rank can be handed a message whose sender has given up, and perhaps reused the memory.
void Supervisor::check_senders(const CheckInProgress& check, std::span<const int> sources) {
  if (std::chrono::steady_clock::now() >= next_reading_) {
    notices_.read(check.op, check.mismatch_check);
    next_reading_ = deadline_after(slice_);
  }
  for (const auto& [peer, failure] : notices_.failures()) {
    if (tallies_[peer].received > failure.delivered &&
        std::ranges::find(sources, peer) != sources.end()) {
      give_up(check.op, failure.cause);
    }
  }
}

void Supervisor::close(const std::string& cause, std::span<const int> aware) {
  if (broken_) return;
  cause_ = cause;
  broken_ = true;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank() || std::ranges::binary_search(aware, peer)) continue;
    notices_.report_failure(peer, {tallies_[peer].delivered, cause});
  }
  if (!is_tracing()) return;
  trace_instant(TraceKind::op, "CommError", cause);
  flush_trace();
}

void Supervisor::abort(const std::string& cause) {
  if (broken_ || (size() > 1 && is_inherited())) return;
  close(cause, {});
  back_end_->abort(cause);
}

void Supervisor::fail_inside(std::string_view op) {
  const std::string cause = cause_of_error(rank(), op);
  abort(cause);
  try {
    throw;
  } catch (const std::bad_alloc&) {
    fail<CommError>(op, cause);
  } catch (const DeviceError&) {
    fail<CommError>(op, cause);
  }
}

void Supervisor::give_up(std::string_view op, const std::string& cause) {
  abort(cause);
  fail<CommError>(op, cause);
}

Supervisor::Lock Supervisor::lock_for(std::string_view op) {
  if (size() > 1) check_not_inherited(op);
  Lock lock(in_use_, std::try_to_lock);
  if (lock) return lock;
  is_contended_ = true;
  lock.lock();
  give_up(op, two_threads_cause(rank()));
}

void Supervisor::remember_kernel_error(std::string_view op) {
  const std::lock_guard lock(kernel_error_mutex_);
  kernel_error_ = cause_of_error(rank(), op);
}

std::string Supervisor::kernel_error() const {
  const std::lock_guard lock(kernel_error_mutex_);
  return kernel_error_;
}

void Supervisor::check_not_inherited(std::string_view op) const {
  if (!is_inherited()) return;
  fail<CommError>(op, "this process is a forked child of rank ", rank(),
                  ", and cannot move data in its place");
}

void Supervisor::refuse(std::string_view op) const {
  fail<CommError>(op, "the context has failed earlier: ", cause_);
}

}  // namespace stridemesh::detail
