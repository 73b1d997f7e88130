#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include <stridemesh/dense/cuda/device_pool.h>
#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/cuda/stream_wait.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/gpu_sharing.h>

namespace stridemesh::detail {
namespace cuda {
namespace {

// Plain data, so that it can still be read while a thread's other objects are destroyed.
thread_local std::array<cudaStream_t, kMaxDevices> current_streams{};

/// Pinning is slow and unpinning waits for every device, so blocks are kept. They are never in use
/// when they come back, since copies wait for their stream.
class PinnedCache {
 public:
  Handle allocate(std::size_t bytes, int device) {
    const std::size_t step = std::max(std::bit_floor(bytes) / 4, kSmallestBlock);
    const std::size_t size = std::max((bytes + step - 1) / step * step, step);
    void* data = take(size);
    if (data == nullptr) {
      const DeviceScope scope(device);
      if (cudaHostAlloc(&data, size, cudaHostAllocPortable) != cudaSuccess) {
        cudaGetLastError();
        trim_to(0);
        check("allocate_pinned", cudaHostAlloc(&data, size, cudaHostAllocPortable));
      }
    }
    return {data, [this, size, device](void* block) { give_back({block, size, device}); }};
  }

  void trim_to(std::size_t bytes) {
    std::list<Block> surplus;
    {
      const std::lock_guard lock(mutex_);
      while (unused_bytes_ > bytes) {
        unused_bytes_ -= unused_.back().size;
        surplus.splice(surplus.end(), unused_, std::prev(unused_.end()));
      }
    }
    for (const Block& block : surplus) {
      const DeviceScope scope(block.device);
      cudaFreeHost(block.data);
    }
  }

 private:
  static constexpr std::size_t kSmallestBlock = std::size_t{64} << 10;
  static constexpr std::size_t kCap = std::size_t{1} << 30;

  struct Block {
    void* data;
    std::size_t size;
    int device;
  };

  void* take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(unused_.begin(), unused_.end(),
                                    [&](const Block& block) { return block.size == size; });
    if (found == unused_.end()) return nullptr;
    void* data = found->data;
    unused_bytes_ -= size;
    unused_.erase(found);
    return data;
  }

  void give_back(const Block& block) {
    {
      const std::lock_guard lock(mutex_);
      unused_.push_front(block);
      unused_bytes_ += block.size;
    }
    trim_to(kCap);
  }

  std::mutex mutex_;
  std::list<Block> unused_;  // Most recently used first.
  std::size_t unused_bytes_ = 0;
};

class CudaBackend final : public DeviceBackend {
 public:
  CudaBackend() {
    status_ = cudaGetDeviceCount(&count_);
    if (status_ != cudaSuccess) cudaGetLastError();
    count_ = status_ == cudaSuccess ? std::min(count_, kMaxDevices) : 0;
  }

  std::string name() override { return "cuda"; }
  int device_count() override { return count_; }

  std::string why_unavailable() override {
    if (status_ == cudaSuccess || status_ == cudaErrorNoDevice) return "no GPU was found";
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver == 0) {
      return concat("no GPU was found: this machine has no NVIDIA driver; install one for CUDA ",
                    CUDART_VERSION / 1000, " or later");
    }
    if (status_ == cudaErrorInsufficientDriver) {
      return concat("no GPU can be used: the NVIDIA driver is for CUDA ", driver / 1000,
                    "; install one for CUDA ", CUDART_VERSION / 1000, " or later");
    }
    return concat("no GPU can be used: ", cudaGetErrorString(status_));
  }

  /// The UUID, which also tells the partitions of one card apart.
  std::string identity(int index) override {
    cudaDeviceProp properties{};
    check("init", cudaGetDeviceProperties(&properties, index));
    return {properties.uuid.bytes, sizeof(properties.uuid.bytes)};
  }

  Handle allocate(int index, std::size_t bytes) override {
    const DeviceScope scope(index);
    DevicePool& from = pool(index);
    return handle_of(from.allocate(bytes, current_streams[index]), from, false, index);
  }

  Handle allocate_pinned(std::size_t bytes) override {
    return pinned_.allocate(bytes, device_in_use_);
  }

  Handle adopt(int index, Handle block, std::size_t bytes) override {
    const DeviceScope scope(index);
    DevicePool& into = pool(index);
    void* data = block.get();
    into.adopt(std::move(block), bytes, current_streams[index]);
    return handle_of(data, into, true, index);
  }

  void record_use(int index, const void* address) override {
    pool(index).note_use(address, current_streams[index]);
  }

  void release_cached(int index) override {
    const DeviceScope scope(index);
    wait_for_stream("release_cached_memory", index);
    pool(index).release_cached(current_streams[index]);
    drop_finished_uploads();
    pinned_.trim_to(0);
  }

  /// With pageable memory CUDA may wait for the stream.
  void queue_upload(int index, void* target, const void* host, std::size_t bytes) {
    const DeviceScope scope(index);
    drop_finished_uploads();
    Handle pinned = pinned_.allocate(bytes, index);
    std::memcpy(pinned.get(), host, bytes);
    check("copy_", cudaMemcpyAsync(target, pinned.get(), bytes, cudaMemcpyHostToDevice,
                                   current_streams[index]));
    Handle end = record_event(index);
    const std::lock_guard lock(uploads_mutex_);
    uploads_.push_back({std::move(pinned), std::move(end)});
  }

  void copy_to_host(int index, void* host, const void* source, std::size_t bytes) override {
    copy(index, host, source, bytes, cudaMemcpyDeviceToHost);
  }

  void copy_from_host(int index, void* target, const void* host, std::size_t bytes) override {
    copy(index, target, host, bytes, cudaMemcpyHostToDevice);
  }

  void synchronize(int index) override {
    const DeviceScope scope(index);
    wait_for_stream("synchronize", index);
  }

  Handle create_stream(int index) override {
    const DeviceScope scope(index);
    DevicePool& memory = pool(index);
    cudaStream_t stream = nullptr;
    check("create_stream", cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {stream, [&memory, index](cudaStream_t finished) {
              const DeviceScope destroying(index);
              memory.retire_stream(finished);
              cudaStreamDestroy(finished);
            }};
  }

  void* current_stream(int index) noexcept override { return current_streams[index]; }

  void* exchange_stream(int index, void* stream) noexcept override {
    auto* next = static_cast<cudaStream_t>(stream);
    // The per-thread stream cannot be named from another thread. The default one is ordered with
    // it.
    if (next == cudaStreamLegacy || next == cudaStreamPerThread) next = nullptr;
    cudaStream_t previous = std::exchange(current_streams[index], next);
    if (previous == next) return previous;
    try {
      const DeviceScope scope(index);
      pool(index).switch_stream(previous, next);
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the next op reports it.
    }
    return previous;
  }

  Handle record_event(int index) override {
    const DeviceScope scope(index);
    cudaEvent_t event = nullptr;
    check("record_event", cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    Handle handle(event, cudaEventDestroy);
    check("record_event", cudaEventRecord(event, current_streams[index]));
    return handle;
  }

  void wait_event(int index, const Handle& event) override {
    if (!event) return;
    const DeviceScope scope(index);
    check("wait_event",
          cudaStreamWaitEvent(current_streams[index], static_cast<cudaEvent_t>(event.get()), 0));
  }

  /// Made on first use, so that a rank touches no GPU but its own.
  DevicePool& pool(int index) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<DevicePool>& entry = pools_[index];
    if (!entry) {
      const DeviceScope scope(index);
      entry = std::make_unique<DevicePool>(index);
      device_in_use_ = index;
    }
    return *entry;
  }

 private:
  struct Upload {
    Handle pinned;
    Handle end;
  };

  void drop_finished_uploads() {
    const std::lock_guard lock(uploads_mutex_);
    while (!uploads_.empty() && gpu_sharing()->has_passed(uploads_.front().end)) {
      uploads_.pop_front();
    }
  }

  static Handle handle_of(void* block, DevicePool& owner, bool is_adopted, int index) {
    return {block, [&owner, is_adopted, index](void* address) {
              const DeviceScope freeing(index);
              owner.free(address, current_streams[index], is_adopted);
            }};
  }

  void copy(int index, void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) {
    if (bytes == 0) return;
    const DeviceScope scope(index);
    // With pageable memory CUDA itself would wait for the stream, and hear of no failure.
    if (has_watchers(index)) wait_for_stream("copy_", index);
    check("copy_", cudaMemcpyAsync(target, source, bytes, kind, current_streams[index]));
    wait_for_stream("copy_", index);
  }

  cudaError_t status_;
  int count_ = 0;
  std::atomic<int> device_in_use_ = 0;  // Pinning needs a context, on any device.
  PinnedCache pinned_;
  std::mutex uploads_mutex_;
  std::list<Upload> uploads_;
  std::mutex mutex_;
  std::array<std::unique_ptr<DevicePool>, kMaxDevices> pools_;
};

CudaBackend& backend() {
  return lasting([] { return CudaBackend(); });
}

}  // namespace

cudaStream_t current_stream(int index) { return current_streams[index]; }

void note_use(int index, const void* address) { backend().record_use(index, address); }

void queue_upload(int index, void* target, const void* host, std::size_t bytes) {
  backend().queue_upload(index, target, host, bytes);
}

void* pool_block_around(int index, const void* address) {
  return backend().pool(index).block_around(address);
}

bool share_pool(int index, int reader) { return backend().pool(index).share_with(reader); }

}  // namespace cuda

DeviceBackend& cuda_backend() { return cuda::backend(); }

}  // namespace stridemesh::detail
