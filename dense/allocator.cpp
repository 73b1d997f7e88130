#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>

#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>

namespace stridemesh {
namespace {

/// The widest element, and the word that GPU kernels read whole.
constexpr std::size_t kCallerAlignment = 16;
constexpr std::size_t kDeviceTypes = static_cast<std::size_t>(DeviceType::custom) + 1;

thread_local bool uses_own_pool = false;

class CallerAllocator {
 public:
  bool is_set() const { return is_set_; }

  std::shared_ptr<const Allocator> get() {
    if (!is_set_) return nullptr;
    const std::lock_guard lock(mutex_);
    return allocator_;
  }

  std::shared_ptr<const Allocator> exchange(std::shared_ptr<const Allocator> allocator) {
    const std::lock_guard lock(mutex_);
    is_set_ = allocator != nullptr;
    return std::exchange(allocator_, std::move(allocator));
  }

 private:
  std::atomic<bool> is_set_ = false;  // Spares most programs the lock.
  detail::ForkSafe<> mutex_;
  std::shared_ptr<const Allocator> allocator_;
};

CallerAllocator& caller_allocator(DeviceType type) {
  auto& by_type = detail::lasting([] { return std::array<CallerAllocator, kDeviceTypes>(); });
  return by_type.at(static_cast<std::size_t>(type));
}

}  // namespace

Allocator set_allocator(DeviceType type, Allocator allocator) {
  const auto previous = caller_allocator(type).exchange(
      allocator ? std::make_shared<const Allocator>(std::move(allocator)) : nullptr);
  return previous ? *previous : nullptr;
}

void detail::use_own_pool_on_this_thread() { uses_own_pool = true; }

bool detail::uses_callers_allocator(DeviceType type) {
  return caller_allocator(type).is_set() && !uses_own_pool;
}

std::shared_ptr<void> detail::allocate_block(Device device, std::size_t bytes) {
  DeviceBackend& backend = backend_of("allocate", device);
  const auto allocator = caller_allocator(device.type).get();
  if (!allocator || uses_own_pool) return backend.allocate(device.index, bytes);

  const std::size_t size =
      (std::max<std::size_t>(bytes, 1) + kCallerAlignment - 1) & -kCallerAlignment;
  Handle block = (*allocator)(device, size);
  if (!block) {
    fail<DeviceError>("allocate", "the caller's allocator is out of memory on ", device, " for ",
                      bytes, " bytes");
  }
  if (reinterpret_cast<std::uintptr_t>(block.get()) % kCallerAlignment != 0) {
    fail<DeviceError>("allocate", "the caller's allocator gave a block on ", device,
                      " that is not aligned to ", kCallerAlignment, " bytes");
  }
  return backend.adopt(device.index, std::move(block), size);
}

}  // namespace stridemesh
