#include <atomic>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/comm/deadline.h>
#include <stridemesh/dist/comm/interrupt.h>
#include <stridemesh/dist/comm/nccl_session.h>

namespace stridemesh::detail {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{5};
/// Queueing takes microseconds. What takes longer is waiting for a peer, and can sleep.
constexpr std::chrono::milliseconds kNcclSpinTime{1};

std::string describe(ncclResult_t result) {
  const char* detail = ncclGetLastError(nullptr);
  const bool has_detail = detail != nullptr && *detail != '\0';
  return concat("NCCL failed (", ncclGetErrorString(result), has_detail ? ": " : "",
                has_detail ? detail : "", ")");
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(comm, &state);
  return result == ncclSuccess ? state : result;
}

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

ncclComm_t& lasting_slot() {
  static std::mutex mutex;
  static auto* const slots = new std::deque<ncclComm_t>;
  const std::lock_guard lock(mutex);
  return slots->emplace_back(nullptr);
}

}  // namespace

NcclSession::NcclSession(Device device, std::chrono::duration<double> timeout)
    : index_(device.index),
      timeout_(timeout),
      backend_(backend_of("init", device)),
      stream_(backend_.create_stream(index_)),
      watchdog_([this] { watch(); }) {}

NcclSession::~NcclSession() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  watchdog_.join();

  int device = 0;
  if (cudaGetDevice(&device) == cudaErrorCudartUnloading) return;  // The process is ending.
  const cuda::DeviceScope scope(index_);
  // An orderly end waits for the peers. They may not be coming if this rank alone has thrown.
  const bool orderly = std::uncaught_exceptions() == 0;
  const Clock::time_point start = Clock::now();
  for (const auto& [ranks, comm] : groups_) {  // Every rank has them in the same order.
    ncclResult_t result = orderly ? ncclCommFinalize(comm) : ncclInternalError;
    if (!is_error(result)) result = state_of(comm);
    while (result == ncclInProgress && Clock::now() - start < timeout_) {
      std::this_thread::sleep_for(kNcclSpinTime);
      result = state_of(comm);
    }
    if (result == ncclSuccess) {
      ncclCommDestroy(comm);
    } else {
      ncclCommAbort(comm);
    }
  }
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
  const ncclResult_t result =
      ncclCommInitRankConfig(&comm, static_cast<int>(ranks.size()), id, position, &config);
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
  ncclResult_t result = ncclCommSplit(parent, /*color=*/0, position, &slot, &config);
  const std::atomic_ref<ncclComm_t> copy(slot);
  Clock::time_point next_poll = deadline_after(kWaitSlice);
  while (!is_error(result) && (result == ncclInProgress || copy.load() == nullptr)) {
    pause(operation, next_poll);
    result = state_of(parent);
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
  const StreamGuard on_own_stream(Device::cuda(index_), stream_.get());
  backend_.wait_event(index_, inputs_ready);

  Operation operation{std::string(op), std::move(peers)};
  ncclComm_t comm = groups_.at(group);
  ncclResult_t result = ncclGroupStart();
  if (!is_error(result)) {
    result = calls(comm, static_cast<cudaStream_t>(stream_.get()));
    const ncclResult_t ended = ncclGroupEnd();
    if (!is_error(result)) result = ended;
  }
  settle(operation, comm, result);

  operation.end = backend_.record_event(index_);
  queue_.push_back(std::move(operation));
  if (queue_.size() == 1) changed_.notify_all();
  return queue_.back().end;
}

void NcclSession::throw_if_failed() {
  const std::lock_guard lock(mutex_);
  rethrow_failure();
}

void NcclSession::abandon(const std::string& cause) {
  const cuda::DeviceScope scope(index_);
  const std::lock_guard lock(mutex_);
  inspect_queue();
  if (!failure_)
    abort_for_caller(queue_.empty() ? std::string_view("nccl") : queue_.front().op, cause);
}

/// The caller is throwing already, so a later call needs to only if queued work is lost.
void NcclSession::abort_for_caller(std::string_view op, std::string_view cause) {
  const bool spoils_results = !queue_.empty();
  abort_with(concat("[", op, "] ", cause));
  if (!spoils_results) cuda::set_pending_error(index_, nullptr);
}

/// One step of a wait on the caller's thread.
void NcclSession::pause(const Operation& operation, Clock::time_point& next_poll) {
  abort_if_late(operation);
  rethrow_failure();
  const Clock::time_point now = Clock::now();
  if (now - operation.start < kNcclSpinTime) return std::this_thread::yield();
  std::this_thread::sleep_for(kNcclSpinTime / 10.0);
  if (now < next_poll) return;
  next_poll = deadline_after(kWaitSlice);
  try {
    poll_interrupt();
  } catch (...) {
    abort_for_caller(operation.op, "the wait for NCCL was interrupted");
    throw;
  }
}

/// Waits until NCCL has put the call on the stream. The first call to a peer also connects to it.
void NcclSession::settle(const Operation& operation, ncclComm_t comm, ncclResult_t result) {
  if (!is_error(result)) result = state_of(comm);
  Clock::time_point next_poll = deadline_after(kWaitSlice);
  while (result == ncclInProgress) {
    pause(operation, next_poll);
    result = state_of(comm);
  }
  if (result != ncclSuccess) abort(operation, describe(result));
  rethrow_failure();
}

void NcclSession::watch() {
  const cuda::DeviceScope scope(index_);
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    inspect_queue();
    if (closing_ && queue_.empty()) return;
    changed_.wait_for(lock, kWatchInterval);
  }
}

void NcclSession::inspect_queue() {
  if (queue_.empty()) return;
  for (const auto& [ranks, comm] : groups_) {
    const ncclResult_t state = state_of(comm);
    if (is_error(state)) return abort(queue_.front(), describe(state));
  }
  while (!queue_.empty()) {
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(queue_.front().end.get()));
    if (status == cudaErrorNotReady) return abort_if_late(queue_.front());
    if (status != cudaSuccess && status != cudaErrorCudartUnloading) {
      return abort(queue_.front(), concat("CUDA failed (", cudaGetErrorString(status), ")"));
    }
    queue_.pop_front();
    if (!queue_.empty()) queue_.front().start = Clock::now();  // It could not start before.
  }
}

void NcclSession::abort_if_late(const Operation& operation) {
  if (Clock::now() - operation.start < timeout_) return;
  abort(operation, concat("timed out after ", Scalar(timeout_.count()), " s"));
}

void NcclSession::abort(const Operation& operation, const std::string& cause) {
  abort_with(
      concat("[", operation.op, "] ", cause, " while waiting for ", name_ranks(operation.peers)));
}

void NcclSession::abort_with(const std::string& message) {
  failure_ = std::make_exception_ptr(CommError(message));
  // The abort lets the streams run on with buffers that were never filled, so this comes first.
  cuda::set_pending_error(index_, failure_);
  // An abort waits for the device, where another communicator's kernel may spin: end all at once.
  std::vector<std::thread> aborts;
  aborts.reserve(groups_.size());
  for (const auto& group : groups_) {
    aborts.emplace_back([this, comm = group.second] {
      const cuda::DeviceScope scope(index_);
      ncclCommAbort(comm);
    });
  }
  for (std::thread& thread : aborts) thread.join();
  groups_.clear();
  queue_.clear();
}

void NcclSession::rethrow_failure() {
  if (!failure_) return;
  cuda::set_pending_error(index_, nullptr);  // The program hears of it now.
  std::rethrow_exception(failure_);
}

}  // namespace stridemesh::detail
