// A stream is a thread with a queue. It lags behind the host unless something waits for it, so work
// that lacks an ordering really does run out of order.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "emulator/emulator.h"

namespace emulator = stridemesh::test::emulator;
using emulator::require;
using emulator::Ticket;

struct CUstream_st {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kLag{2};

  struct Task {
    std::function<void()> work;
    Clock::time_point due;
  };

  explicit CUstream_st(int index) : device(index) {}

  Ticket push(std::function<void()> work) {
    const std::lock_guard lock(mutex);
    require(!destroyed, "a stream was used after it was destroyed");
    if (queued == 0) std::thread([this] { serve(); }).detach();
    queue.push_back({std::move(work), Clock::now() + kLag});
    if (queue.size() == 1) has_work.notify_one();
    return {this, ++queued};
  }

  Ticket end() {
    const std::lock_guard lock(mutex);
    require(!destroyed, "a stream was used after it was destroyed");
    return {this, queued};
  }

  void hurry_to(std::uint64_t place) {
    const std::lock_guard lock(mutex);
    if (place <= wanted) return;
    wanted = place;
    has_work.notify_one();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      has_work.wait(lock, [&] { return destroyed || !queue.empty(); });
      if (queue.empty()) return;
      has_work.wait_until(lock, queue.front().due, [&] { return wanted > done; });
      const Task task = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      task.work();
      lock.lock();
      ++done;
      if (done <= wanted) progressed.notify_all();
    }
  }

  const int device;
  std::mutex mutex;
  std::condition_variable has_work;
  std::condition_variable progressed;
  std::deque<Task> queue;
  // Counts of tasks.
  std::uint64_t queued = 0;
  std::uint64_t wanted = 0;
  std::atomic<std::uint64_t> done = 0;
  bool destroyed = false;
};

struct CUevent_st {
  int device;
  Ticket recorded = {};
};

namespace {

/// Streams are never deleted, so that a use after cudaStreamDestroy can be reported.
struct Streams {
  Streams() {
    for (int device = 0; device < emulator::kDevices; ++device) {
      defaults.push_back(&all.emplace_back(device));
    }
  }

  std::mutex mutex;
  std::deque<CUstream_st> all;
  std::vector<CUstream_st*> defaults;
};

Streams& streams() {
  static auto* const instance = new Streams;  // Its threads run until the process ends.
  return *instance;
}

CUstream_st& resolve(cudaStream_t stream) {
  const bool is_default = stream == nullptr || stream == cudaStreamLegacy;
  return is_default ? *streams().defaults[emulator::current_device()] : *stream;
}

std::atomic<int> global_captures = 0;
std::atomic<bool> capture_is_spoiled = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

cudaError_t query(const Ticket& ticket) {
  if (const cudaError_t status = emulator::check_no_capture()) return status;
  return ticket.has_passed() ? cudaSuccess : emulator::report(cudaErrorNotReady);
}

}  // namespace

bool Ticket::has_passed() const { return stream == nullptr || stream->done >= place; }

void Ticket::wait() const {
  if (has_passed()) return;
  stream->hurry_to(place);
  std::unique_lock lock(stream->mutex);
  stream->progressed.wait(lock, [&] { return has_passed(); });
}

Ticket emulator::enqueue(cudaStream_t stream, std::function<void()> work) {
  require(resolve(stream).device == current_device(), "the stream's device is not current");
  return resolve(stream).push(std::move(work));
}

cudaError_t emulator::check_no_capture() {
  if (global_captures == 0 || capture_mode != cudaStreamCaptureModeGlobal) return cudaSuccess;
  capture_is_spoiled = true;
  return report(cudaErrorStreamCaptureUnsupported);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  require(flags == cudaStreamNonBlocking, "streams that wait for the default one are not modelled");
  const std::lock_guard lock(streams().mutex);
  *stream = &streams().all.emplace_back(emulator::current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(stream->mutex);
  require(!std::exchange(stream->destroyed, true), "a stream was destroyed twice");
  stream->has_work.notify_one();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t status = emulator::check_no_capture()) return status;
  resolve(stream).end().wait();
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Ticket end = resolve(stream).end();
  end.stream->hurry_to(end.place);
  return query(end);
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t status = emulator::check_no_capture()) return status;
  std::vector<Ticket> ends;
  {
    const std::lock_guard lock(streams().mutex);
    for (CUstream_st& stream : streams().all) {
      const std::lock_guard stream_lock(stream.mutex);
      if (stream.device == emulator::current_device()) ends.push_back({&stream, stream.queued});
    }
  }
  for (const Ticket& end : ends) end.wait();
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  resolve(stream).push([=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  resolve(stream).push([recorded = event->recorded] { recorded.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st{emulator::current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  require(event->device == resolve(stream).device, "an event was recorded on another device");
  event->recorded = resolve(stream).end();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->recorded); }

// Of graph capture there is only its ban on other threads' calls.
cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, cudaStreamCaptureMode mode) {
  require(mode == cudaStreamCaptureModeGlobal, "only global capture is modelled");
  ++global_captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  *graph = nullptr;
  --global_captures;
  if (!capture_is_spoiled.exchange(false)) return cudaSuccess;
  return emulator::report(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
