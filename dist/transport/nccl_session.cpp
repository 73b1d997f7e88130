#include <algorithm>
#include <atomic>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/transport/deadline.h>
#include <stridemesh/dist/transport/nccl_calls.h>
#include <stridemesh/dist/transport/nccl_library.h>
#include <stridemesh/dist/transport/nccl_session.h>

namespace stridemesh::detail {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{5};
/// Queueing takes microseconds. What takes longer is waiting for a peer, and can sleep.
constexpr std::chrono::milliseconds kNcclSpinTime{1};
/// The start that a notice gets over the stale bytes of an abort.
constexpr std::chrono::milliseconds kNoticeLead{200};

ncclComm_t& lasting_slot() {
  static std::mutex mutex;
  static auto* const slots = new std::deque<ncclComm_t>;
  const std::lock_guard lock(mutex);
  return slots->emplace_back(nullptr);
}

}  // namespace

NcclSession::NcclSession(const std::shared_ptr<Communicator>& host, Device device,
                         std::chrono::duration<double> timeout)
    : index_(device.index),
      rank_(host->rank()),
      timeout_(timeout),
      backend_(backend_of("init", device)),
      stream_(backend_.create_stream(index_)),
      captured_stream_(backend_.create_stream(index_)),
      notices_(host),
      started_(host->size()),
      finished_(host->size()),
      watchdog_(start_gpu_thread(index_, [this] { watch(); })) {}

NcclSession::~NcclSession() {
  const cuda::DeviceScope scope(index_);
  {
    std::unique_lock lock(mutex_);
    while (unconfirmed_op_ && !failure_) {
      inspect_before_leaving();
      if (queue_.empty()) break;
      changed_.wait_for(lock, kWatchInterval);
    }
    if (failure_) abort_groups();
    closing_ = true;
  }
  changed_.notify_all();
  watchdog_.join();
  retire_nccl(index_, take_groups(), timeout_);
}

bool NcclSession::has_group(const Ranks& ranks) {
  const std::lock_guard lock(mutex_);
  rethrow_failure();
  return groups_.contains(ranks);
}

void NcclSession::join_group(std::string_view op, const Ranks& ranks, int position,
                             const ncclUniqueId& id) {
  const cuda::DeviceScope scope(index_);
  const std::lock_guard lock(mutex_);
  rethrow_failure();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = nccl_library().ncclCommInitRankConfig(
      &comm, static_cast<int>(ranks.size()), id, position, &config);
  if (comm != nullptr) groups_.emplace(ranks, comm);
  settle({std::string(op), ranks}, comm, result);
}

void NcclSession::copy_group(const Ranks& ranks, int position, ncclComm_t parent) {
  const cuda::DeviceScope scope(index_);
  const std::lock_guard lock(mutex_);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  // With a non-blocking parent, a thread of NCCL fills it in later, even if we have given up.
  ncclComm_t& slot = lasting_slot();
  const Operation operation{"init", ranks};
  ncclResult_t result = nccl_library().ncclCommSplit(parent, /*color=*/0, position, &slot, &config);
  const std::atomic_ref<ncclComm_t> copy(slot);
  Clock::time_point next_poll = deadline_after(kWaitSlice);
  while (!is_nccl_error(result) && (result == ncclInProgress || copy.load() == nullptr)) {
    pause(operation, next_poll);
    result = nccl_state(parent);
  }
  ncclComm_t comm = copy.load();
  if (comm != nullptr) groups_.emplace(ranks, comm);
  settle(operation, comm, result);
}

Handle NcclSession::enqueue(std::string_view op, const Ranks& group, Ranks peers,
                            const Calls& calls) {
  const cuda::DeviceScope scope(index_);
  const std::lock_guard lock(mutex_);
  rethrow_failure();
  const Handle inputs_ready = backend_.record_event(index_);
  Operation operation{std::string(op), std::move(peers)};
  if (cuda::is_capturing(cuda::current_stream(index_))) {
    // This wait takes the stream into the capture, and the caller's wait brings it back.
    cuda::check(op, cudaStreamWaitEvent(static_cast<cudaStream_t>(captured_stream_.get()),
                                        static_cast<cudaEvent_t>(inputs_ready.get()), 0));
    const StreamGuard in_capture(Device::cuda(index_), captured_stream_.get());
    launch(operation, group, captured_stream_, calls);
    return backend_.record_event(index_);
  }

  const StreamGuard on_own_stream(Device::cuda(index_), stream_.get());
  backend_.wait_event(index_, inputs_ready);
  for (const int peer : operation.peers) ++started_[peer];
  launch(operation, group, stream_, calls);

  unconfirmed_op_ = operation.op;
  operation.end = backend_.record_event(index_);
  queue_.push_back(std::move(operation));
  if (queue_.size() == 1) changed_.notify_all();
  return queue_.back().end;
}

void NcclSession::launch(const Operation& operation, const Ranks& group, const Handle& stream,
                         const Calls& calls) {
  ncclComm_t comm = groups_.at(group);
  ncclResult_t result = nccl_library().ncclGroupStart();
  if (!is_nccl_error(result)) {
    result = calls(comm, static_cast<cudaStream_t>(stream.get()));
    const ncclResult_t ended = nccl_library().ncclGroupEnd();
    if (!is_nccl_error(result)) result = ended;
  }
  settle(operation, comm, result);
}

void NcclSession::throw_if_failed() {
  const std::lock_guard lock(mutex_);
  rethrow_failure();
}

void NcclSession::check_queued_work() {
  if (!notices_.are_within_reach()) return;
  std::unique_lock lock(mutex_);
  if (!unconfirmed_op_) return;
  inspect_queue();
  fail_if_a_peer_aborted();
  rethrow_failure();
  if (queue_.empty()) return unconfirmed_op_.reset();
  lock.unlock();
  try {
    poll_interrupt();
  } catch (...) {
    abandon(interrupt_cause(rank_));
    throw;
  }
}

void NcclSession::abandon(const std::string& cause) {
  const cuda::DeviceScope scope(index_);
  const std::lock_guard lock(mutex_);
  inspect_before_leaving();
  if (!failure_ && queue_.empty()) unconfirmed_op_.reset();
  record_failure(unconfirmed_op_.value_or("nccl"), cause);
  abort_groups();
}

/// One step of a wait on the caller's thread.
void NcclSession::pause(const Operation& operation, Clock::time_point& next_poll) {
  fail_if_late(operation);
  rethrow_failure();
  const Clock::time_point now = Clock::now();
  if (now - operation.start < kNcclSpinTime) return std::this_thread::yield();
  std::this_thread::sleep_for(kNcclSpinTime / 10.0);
  if (now < next_poll) return;
  next_poll = deadline_after(kWaitSlice);
  for (const auto& [peer, notice] : notices_.read()) {
    if (std::ranges::count(operation.peers, peer) > 0) record_failure(operation.op, notice.cause);
  }
  try {
    poll_interrupt();
  } catch (...) {
    record_failure(operation.op, interrupt_cause(rank_));
    abort_groups();
    throw;
  }
}

/// Waits until NCCL has put the call on the stream. The first call to a peer also connects to it.
void NcclSession::settle(const Operation& operation, ncclComm_t comm, ncclResult_t result) {
  if (!is_nccl_error(result)) result = nccl_state(comm);
  Clock::time_point next_poll = deadline_after(kWaitSlice);
  while (result == ncclInProgress) {
    pause(operation, next_poll);
    result = nccl_state(comm);
  }
  if (result != ncclSuccess) fail_waiting(operation, describe_nccl_error(result));
  rethrow_failure();
}

void NcclSession::watch() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (closing_) return;
    inspect_queue();
    const bool is_long_wait = !queue_.empty() && Clock::now() - queue_.front().start > kWaitSlice;
    if (is_long_wait && notices_.are_within_reach()) fail_if_a_peer_aborted();
    // Where only the caller's thread can send notices, it gets one more timeout to come and do so.
    // By then the peers have timed out themselves.
    if (failure_ && (notices_.are_within_reach() || Clock::now() > abort_deadline_)) abort_groups();
    changed_.wait_for(lock, kWatchInterval);
  }
}

void NcclSession::inspect_queue() {
  if (failure_ || queue_.empty()) return;
  for (const auto& [ranks, comm] : groups_) {
    const ncclResult_t state = nccl_state(comm);
    if (is_nccl_error(state)) return fail_waiting(queue_.front(), describe_nccl_error(state));
  }
  while (!queue_.empty()) {
    const Operation& first = queue_.front();
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(first.end.get()));
    if (status != cudaSuccess) cudaGetLastError();  // The host program must not find it there.
    if (status == cudaErrorNotReady) return fail_if_late(first);
    if (status != cudaSuccess && status != cudaErrorCudartUnloading) {
      return fail_waiting(first, concat("CUDA failed (", cudaGetErrorString(status), ")"));
    }
    for (const int peer : first.peers) ++finished_[peer];
    queue_.pop_front();
    if (!queue_.empty()) queue_.front().start = Clock::now();  // It could not start before.
  }
}

void NcclSession::inspect_before_leaving() noexcept {
  try {
    inspect_queue();
    fail_if_a_peer_aborted();
  } catch (...) {  // Only an interrupt, inside a host that is written in Python.
    record_failure(*unconfirmed_op_, interrupt_cause(rank_));
  }
}

void NcclSession::fail_if_late(const Operation& operation) {
  if (Clock::now() - operation.start < timeout_) return;
  record_failure(operation.op, timeout_cause(rank_, timeout_, operation.peers));
}

void NcclSession::fail_if_a_peer_aborted() {
  if (failure_ || !unconfirmed_op_) return;
  try {
    for (const auto& [peer, notice] : notices_.read()) {
      if (notice.loses_work || started_[peer] > notice.finished) {
        return record_failure(*unconfirmed_op_, notice.cause);
      }
    }
  } catch (const CommError& error) {
    record_failure(*unconfirmed_op_, error.what());
  }
}

void NcclSession::fail_waiting(const Operation& operation, const std::string& cause) {
  // A peer that aborts closes its connections. It has said why.
  fail_if_a_peer_aborted();
  record_failure(operation.op, concat(cause, " while rank ", rank_, " was waiting for ",
                                      name_ranks(operation.peers)));
}

/// Only the first counts.
void NcclSession::record_failure(std::string_view op, const std::string& cause) {
  if (failure_) return;
  cause_ = cause;
  failure_ = std::make_exception_ptr(CommError(concat("[", op, "] ", cause)));
  abort_deadline_ = deadline_after(timeout_);
  // An abort lets the streams run on with buffers that were never filled, so this comes first.
  if (unconfirmed_op_) cuda::set_pending_error(index_, failure_);
}

void NcclSession::abort_groups() {
  if (groups_.empty()) return;
  const bool loses_work = unconfirmed_op_.has_value() || started_ != finished_;
  notices_.send(finished_, loses_work, cause_);
  if (loses_work) std::this_thread::sleep_for(kNoticeLead);
  abort_nccl(index_, take_groups());
  queue_.clear();
}

void NcclSession::rethrow_failure() {
  if (!failure_) return;
  abort_groups();
  // The program hears of the lost results now.
  if (std::exchange(unconfirmed_op_, std::nullopt)) cuda::set_pending_error(index_, nullptr);
  std::rethrow_exception(failure_);
}

std::vector<ncclComm_t> NcclSession::take_groups() {
  std::vector<ncclComm_t> comms;
  for (const auto& [ranks, comm] : std::exchange(groups_, {})) comms.push_back(comm);
  return comms;
}

}  // namespace stridemesh::detail
