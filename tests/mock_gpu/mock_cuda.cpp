#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/kernels/builtins.h>

#include "mock_gpu/mock_gpu.h"

namespace mock = stridemesh::test::mock;

// Streams are never deleted, so that a use after cudaStreamDestroy can be reported.
struct CUstream_st {
  explicit CUstream_st(int index) : device(index) {
    std::thread([this] { serve(); }).detach();
  }

  void push(std::function<void()> work) {
    const std::lock_guard lock(mutex);
    EXPECT_FALSE(destroyed) << "a stream was used after it was destroyed";
    destroyed = !work;
    queue.push_back(std::move(work));
    filled.notify_one();
  }

  std::shared_future<void> mark() {
    const auto reached = std::make_shared<std::promise<void>>();
    std::shared_future<void> future = reached->get_future().share();
    push([reached] { reached->set_value(); });
    return future;
  }

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      filled.wait(lock, [&] { return !queue.empty(); });
      const std::function<void()> work = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      if (!work) return;
      work();
    }
  }

  int device;
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<std::function<void()>> queue;
  std::atomic<bool> destroyed = false;
};

struct CUevent_st {
  int device;
  std::shared_future<void> reached;
};

struct CUmemPoolHandle_st {
  std::atomic<std::size_t> threshold = 0;
};

namespace {

struct Machine {
  std::mutex mutex;
  std::deque<CUstream_st> streams;  // The first ones are the devices' default streams.
  std::array<CUmemPoolHandle_st, mock::kDevices> pools;
  std::set<const void*> blocks;
  std::atomic<int> pinned_allocations = 0;

  Machine() {
    for (int device = 0; device < mock::kDevices; ++device) streams.emplace_back(device);
  }
};

Machine& machine() {
  static auto* const instance = new Machine;  // Its threads run until the process ends.
  return *instance;
}

thread_local int current_device = 0;

CUstream_st& resolve(cudaStream_t stream) {
  if (stream != nullptr) return *stream;
  const std::lock_guard lock(machine().mutex);
  return machine().streams[current_device];
}

template <class T, class Value>
cudaError_t give(T* result, Value value) {
  *result = value;
  return cudaSuccess;
}

}  // namespace

void mock::enqueue(cudaStream_t stream, std::function<void()> work) {
  EXPECT_EQ(resolve(stream).device, current_device) << "the stream's device is not current";
  resolve(stream).push(std::move(work));
}

bool mock::is_allocated(const void* block) {
  const std::lock_guard lock(machine().mutex);
  return machine().blocks.contains(block);
}

std::size_t mock::release_threshold(int device) { return machine().pools.at(device).threshold; }
int mock::pinned_allocations() { return machine().pinned_allocations; }

/// The CPU's kernels, queued on the current stream. As on a GPU, they keep no memory alive.
std::vector<stridemesh::Kernel> stridemesh::detail::cuda_kernels() {
  std::vector<Kernel> kernels = cpu_kernels();
  for (Kernel& kernel : kernels) {
    kernel.backend = DeviceType::cuda;
    kernel.function = [run = std::move(kernel.function)](std::span<const DenseTensor> tensors,
                                                         std::span<const Scalar> attributes) {
      const int index = tensors[0].device().index;
      const cuda::DeviceScope scope(index);
      std::vector<DenseTensor> borrowed;
      for (const DenseTensor& x : tensors) {
        if (!x.has_storage()) {
          borrowed.push_back(x);
          continue;
        }
        cuda::note_use(index, x.raw_data());
        borrowed.emplace_back(Storage::borrow(x.storage().data(), x.storage().nbytes()), x.dtype(),
                              x.shape(), x.strides(), x.offset());
      }
      mock::enqueue(cuda::current_stream(index),
                    [run, borrowed, copied = std::vector(attributes.begin(), attributes.end())] {
                      run(borrowed, copied);
                    });
    };
  }
  return kernels;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaGetDeviceCount(int* count) { return give(count, mock::kDevices); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) { return give(&current_device, device); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "cudaErrorMock"; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "mock error"; }

/// The last device has no memory pools.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int device) {
  return give(value, device + 1 < mock::kDevices ? 1 : 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return give(&properties->uuid.bytes[15], static_cast<char>(device));
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  return give(unused, *total = mock::kDeviceBytes);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(machine().mutex);
  return give(stream, &machine().streams.emplace_back(current_device));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->push(nullptr);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  resolve(stream).mark().wait();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  resolve(stream).push([reached = event->reached] { reached.wait(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give(event, new CUevent_st{current_device, {}});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  EXPECT_EQ(event->device, resolve(stream).device);
  return give(&event->reached, resolve(stream).mark());
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const bool done = event->reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  mock::enqueue(stream, [=] { std::memcpy(target, source, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** block, size_t bytes) {
  if (bytes > mock::kDeviceBytes) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(machine().mutex);
  *block = std::malloc(bytes);
  machine().blocks.insert(*block);
  return cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  std::vector<std::shared_future<void>> marks;
  std::unique_lock lock(machine().mutex);
  for (CUstream_st& stream : machine().streams) {
    if (stream.device == current_device && !stream.destroyed) marks.push_back(stream.mark());
  }
  lock.unlock();
  for (const auto& mark : marks) mark.wait();
  lock.lock();
  EXPECT_EQ(machine().blocks.erase(block), 1U);
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return give(pool, &machine().pools.at(properties->location.id));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr /*name*/, void* value) {
  return give(&pool->threshold, *static_cast<std::uint64_t*>(value));
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, size_t /*bytes*/) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** block, size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  const cudaError_t status = cudaMalloc(block, bytes);
  // Until the stream gets here, the block may still belong to its last owner.
  if (status == cudaSuccess) {
    mock::enqueue(stream, [data = *block, bytes] {
      std::memset(data, 0xCD, std::min<size_t>(bytes, size_t{1} << 20));
    });
  }
  return status;
}

cudaError_t cudaFreeAsync(void* block, cudaStream_t stream) {
  mock::enqueue(stream, [block] {
    const std::lock_guard lock(machine().mutex);
    EXPECT_EQ(machine().blocks.erase(block), 1U);
    std::free(block);
  });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned /*flags*/) {
  ++machine().pinned_allocations;
  return give(block, std::malloc(bytes));
}

cudaError_t cudaFreeHost(void* block) {
  std::free(block);
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
