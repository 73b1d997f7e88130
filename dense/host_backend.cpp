// Host memory. Faulting in a fresh large block costs more than the copy that fills it, so large
// blocks sit on huge pages and are kept for reuse.

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

#include <sys/mman.h>

#include <stridemesh/dense/block_pool.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>

namespace stridemesh::detail {
namespace {

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kSmallestPooled = std::size_t{128} << 10;

/// Eight sizes per power of two, so that near sizes share blocks and waste at most an eighth.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) / step * step;
}

class HostBackend final : public DeviceBackend {
 public:
  std::string name() override { return "cpu"; }
  int device_count() override { return 1; }

  Handle allocate(int /*index*/, std::size_t bytes) override {
    if (bytes < kSmallestPooled) return {allocate_fresh(std::max(bytes, kCacheLine)), std::free};
    const Block block = take(size_class(bytes));
    return {block.data, [this, size = block.size](void* data) {
              const std::lock_guard lock(mutex_);
              pool_.give_back({data, size});
            }};
  }

  void release_cached(int /*index*/) override {
    const std::lock_guard lock(mutex_);
    pool_.trim_to(0);
  }

  void copy_to_host(int /*index*/, void* host, const void* source, std::size_t bytes) override {
    std::memcpy(host, source, bytes);
  }

  void copy_from_host(int /*index*/, void* target, const void* host, std::size_t bytes) override {
    std::memcpy(target, host, bytes);
  }

 private:
  using Block = BlockPool::Block;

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

  /// malloc may keep the pages of a freed block, and cannot fit a larger one there.
  static void release(Block block) {
    if (block.size >= kHugePage) madvise(block.data, block.size, MADV_DONTNEED);
    std::free(block.data);
  }

  Block take(std::size_t size) {
    std::unique_lock lock(mutex_);
    if (const std::optional<Block> kept = pool_.take(size)) return *kept;
    lock.unlock();
    void* const data = allocate_fresh(size);
    lock.lock();
    pool_.add(size);
    return {data, size};
  }

  ForkSafe<> mutex_;
  BlockPool pool_{release};
};

}  // namespace

DeviceBackend& host_backend() {
  return lasting([] { return HostBackend(); });
}

}  // namespace stridemesh::detail
