#include <array>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/cuda/stream_wait.h>

namespace stridemesh::detail::cuda {
namespace {

using Watchers = std::vector<std::weak_ptr<StreamWatcher>>;

/// A wait spins at first, as most are short.
constexpr std::chrono::milliseconds kSpinTime{1};
constexpr std::chrono::microseconds kNap{50};
constexpr std::chrono::milliseconds kCheckInterval{20};

struct WatchedDevice {
  std::mutex mutex;
  Watchers watchers;
  std::exception_ptr pending_error;
};

WatchedDevice& watched(int index) {
  // Never destroyed: static tensors may be read later.
  static auto* const devices = new std::array<WatchedDevice, kMaxDevices>;
  return devices->at(index);
}

Watchers watchers_of(int index) {
  WatchedDevice& device = watched(index);
  const std::lock_guard lock(device.mutex);
  std::erase_if(device.watchers, [](const auto& watcher) { return watcher.expired(); });
  return device.watchers;
}

std::exception_ptr exchange_pending_error(int index, std::exception_ptr error) {
  WatchedDevice& device = watched(index);
  const std::lock_guard lock(device.mutex);
  return std::exchange(device.pending_error, std::move(error));
}

void throw_if_work_failed(int index) {
  for (const auto& watcher : watchers_of(index)) {
    if (const auto alive = watcher.lock()) alive->check_queued_work();
  }
  if (const auto error = exchange_pending_error(index, nullptr)) std::rethrow_exception(error);
}

cudaError_t poll_stream(int index) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  Clock::time_point next_check = start + kCheckInterval;
  while (true) {
    const cudaError_t status = cudaStreamQuery(current_stream(index));
    if (status != cudaErrorNotReady) return status;
    cudaGetLastError();  // The host program must not find it there.
    const Clock::time_point now = Clock::now();
    now - start < kSpinTime ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    if (now < next_check) continue;
    next_check = now + kCheckInterval;
    throw_if_work_failed(index);
  }
}

}  // namespace

void add_watcher(int index, std::weak_ptr<StreamWatcher> watcher) {
  WatchedDevice& device = watched(index);
  const std::lock_guard lock(device.mutex);
  device.watchers.push_back(std::move(watcher));
}

bool has_watchers(int index) { return !watchers_of(index).empty(); }

void set_pending_error(int index, std::exception_ptr error) {
  exchange_pending_error(index, std::move(error));
}

void wait_for_stream(std::string_view op, int index) {
  const cudaError_t status =
      has_watchers(index) ? poll_stream(index) : cudaStreamSynchronize(current_stream(index));
  throw_if_work_failed(index);
  check(op, status);
}

}  // namespace stridemesh::detail::cuda
