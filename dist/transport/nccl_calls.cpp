#include <atomic>
#include <cstdlib>
#include <mutex>
#include <utility>

#include <unistd.h>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/deadline.h>
#include <stridemesh/dist/transport/nccl_calls.h>
#include <stridemesh/dist/transport/nccl_library.h>

namespace stridemesh::detail {
namespace {

constexpr std::chrono::milliseconds kRetireInterval{1};
/// How long the end of the process waits for NCCL to send its last bytes and shut down.
constexpr std::chrono::seconds kExitPatience{5};

std::atomic<int> retiring_threads = 0;

/// Comes before CUDA's own exit handler, which is older.
void wait_for_retiring_threads_at_exit() {
  static const pid_t process = getpid();  // A forked child has none of the threads.
  static std::once_flag registered;
  std::call_once(registered, std::atexit, [] {
    const auto deadline = deadline_after(kExitPatience);
    while (retiring_threads > 0 && getpid() == process &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kRetireInterval);
    }
  });
}

void finalize_and_free(const std::vector<ncclComm_t>& comms, Seconds timeout) {
  const auto deadline = deadline_after(timeout);
  for (ncclComm_t comm : comms) {  // Every rank has them in the same order.
    ncclResult_t result = nccl_library().ncclCommFinalize(comm);
    if (!is_nccl_error(result)) result = nccl_state(comm);
    while (result == ncclInProgress && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kRetireInterval);
      result = nccl_state(comm);
    }
    result == ncclSuccess ? nccl_library().ncclCommDestroy(comm)
                          : nccl_library().ncclCommAbort(comm);
  }
}

}  // namespace

std::string describe_nccl_error(ncclResult_t result) {
  const char* detail = nccl_library().ncclGetLastError(nullptr);
  const bool has_detail = detail != nullptr && *detail != '\0';
  return concat("NCCL failed (", nccl_library().ncclGetErrorString(result), has_detail ? ": " : "",
                has_detail ? detail : "", ")");
}

ncclResult_t nccl_state(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = nccl_library().ncclCommGetAsyncError(comm, &state);
  return result == ncclSuccess ? state : result;
}

std::thread start_gpu_thread(int index, std::function<void()> body) {
  return std::thread([index, body = std::move(body)] {
    const cuda::DeviceScope scope(index);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
    cudaThreadExchangeStreamCaptureMode(&mode);
    body();
  });
}

// An abort waits for the device, where another communicator's kernel may spin: end all at once.
void abort_nccl(int index, const std::vector<ncclComm_t>& comms) {
  std::vector<std::thread> threads;
  threads.reserve(comms.size());
  for (ncclComm_t comm : comms) {
    threads.push_back(start_gpu_thread(index, [comm] { nccl_library().ncclCommAbort(comm); }));
  }
  for (std::thread& thread : threads) thread.join();
}

void retire_nccl(int index, std::vector<ncclComm_t> comms, std::chrono::duration<double> timeout) {
  int device = 0;
  if (comms.empty() || cudaGetDevice(&device) == cudaErrorCudartUnloading) return;
  wait_for_retiring_threads_at_exit();
  ++retiring_threads;
  start_gpu_thread(index, [comms = std::move(comms), timeout] {
    finalize_and_free(comms, timeout);
    --retiring_threads;
  }).detach();
}

}  // namespace stridemesh::detail
