// Host memory. Faulting in a fresh large block costs more than the copy that fills it, so large
// blocks sit on huge pages and are kept for reuse.

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>

#include <sys/mman.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>

namespace stridemesh::detail {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kLargestTiny = 896;
constexpr std::size_t kSmallestPooled = std::size_t{128} << 10;
constexpr std::size_t kPoolCap = std::size_t{2} << 30;

/// Eight sizes per power of two, so that near sizes share blocks and waste at most an eighth.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

/// malloc keeps blocks of up to 1 KiB ready for each thread, which posix_memalign does not use.
Handle allocate_tiny(std::size_t bytes) {
  std::size_t room = bytes + kCacheLine;
  void* block = std::malloc(room);
  if (block == nullptr) fail<DeviceError>("allocate", "out of host memory for ", bytes, " bytes");
  void* data = block;
  return {std::align(kCacheLine, bytes, data, room), [block](void* /*data*/) { std::free(block); }};
}

class HostBackend final : public DeviceBackend {
 public:
  std::string name() override { return "cpu"; }
  int device_count() override { return 1; }

  Handle allocate(int /*index*/, std::size_t bytes) override {
    if (bytes <= kLargestTiny) return allocate_tiny(bytes);
    if (bytes < kSmallestPooled) return {allocate_fresh(bytes), std::free};
    const std::size_t size = size_class(bytes);
    void* data = take(size);
    if (data == nullptr) data = allocate_fresh(size);
    return {data, [this, size](void* block) { give_back({block, size}); }};
  }

  void release_cached(int /*index*/) override {
    const std::lock_guard lock(mutex_);
    trim_to(0);
  }

  void copy_to_host(int /*index*/, void* host, const void* source, std::size_t bytes) override {
    std::memcpy(host, source, bytes);
  }

  void copy_from_host(int /*index*/, void* target, const void* host, std::size_t bytes) override {
    std::memcpy(target, host, bytes);
  }

 private:
  struct Block {
    void* data;
    std::size_t size;
  };

  void* allocate_fresh(std::size_t size) {
    const std::size_t alignment = size >= kHugePage ? kHugePage : kCacheLine;
    void* data = nullptr;
    if (posix_memalign(&data, alignment, size) != 0) {
      release_cached(0);
      if (posix_memalign(&data, alignment, size) != 0) {
        fail<DeviceError>("allocate", "out of host memory for ", size, " bytes");
      }
    }
    if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
    return data;
  }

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

  void give_back(Block block) {
    if (block.size > kPoolCap) return std::free(block.data);
    const std::lock_guard lock(mutex_);
    unused_.push_front(block);
    unused_bytes_ += block.size;
    trim_to(kPoolCap);
  }

  void trim_to(std::size_t bytes) {
    while (unused_bytes_ > bytes) {
      std::free(unused_.back().data);
      unused_bytes_ -= unused_.back().size;
      unused_.pop_back();
    }
  }

  ForkSafe<> mutex_;
  std::list<Block> unused_;  // Most recently used first.
  std::size_t unused_bytes_ = 0;
};

}  // namespace

DeviceBackend& host_backend() {
  static auto* const backend = new HostBackend;  // Never destroyed: static tensors may die later.
  return *backend;
}

}  // namespace stridemesh::detail
