#pragma once

// Stand-ins for the CUDA runtime and NCCL, to which the real back end and communicator are linked.
// A stream is a thread with a queue, so work that lacks an ordering really does run out of order.

#include <cstddef>
#include <functional>
#include <future>

#include <cuda_runtime_api.h>

namespace stridemesh::test::mock {

inline constexpr int kDevices = 4;
inline constexpr std::size_t kDeviceBytes = std::size_t{1} << 30;

/// A null stream is the default one of the thread's current device.
void enqueue(cudaStream_t stream, std::function<void()> work);

/// Holds a stream up until it is opened or dies.
class Gate {
 public:
  explicit Gate(void* stream) {
    enqueue(static_cast<cudaStream_t>(stream),
            [opened = opened_.get_future().share()] { opened.wait(); });
  }
  void open() { opened_ = {}; }

 private:
  std::promise<void> opened_;
};

/// Whether the pool could not yet give this block to someone else.
bool is_allocated(const void* block);
std::size_t release_threshold(int device);
int pinned_allocations();

/// Makes every live NCCL communicator report a network error.
void break_network();
int communicators_created();
int communicators_alive();
/// Calls of all-gather and its kin, over all ranks.
int collectives_run();

}  // namespace stridemesh::test::mock
