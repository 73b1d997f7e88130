#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/storage.h>

namespace stridemesh {
namespace {

constexpr std::int64_t kLargestTinyStorage = 896;
constexpr std::size_t kTinyAlignment = 64;

/// Allocates `bytes` more than it is asked for, and says where in them aligned elements can begin.
template <class T>
struct WithElements {
  using value_type = T;  // NOLINT(readability-identifier-naming)

  WithElements(std::size_t own_bytes, void** own_data) : bytes(own_bytes), data(own_data) {}
  template <class U>
  WithElements(const WithElements<U>& other) : bytes(other.bytes), data(other.data) {}

  T* allocate(std::size_t count) const {
    std::size_t room = bytes + kTinyAlignment;
    auto* const first = static_cast<T*>(operator new(count * sizeof(T) + room));
    *data = first + count;
    std::align(kTinyAlignment, bytes, *data, room);
    return first;
  }
  template <class U>
  void construct(U* place) const {
    new (place) U;  // Its members have their own initial values.
  }
  void deallocate(T* first, std::size_t /*count*/) const { operator delete(first); }
  bool operator==(const WithElements& /*other*/) const { return true; }

  std::size_t bytes;
  void** data;
};

}  // namespace

Storage Storage::allocate(std::int64_t bytes, Device device) {
  if (bytes < 0) detail::fail<ValueError>("Storage", "the size ", bytes, " is negative");
  // One call of malloc then serves, in place of three.
  if (bytes <= kLargestTinyStorage && device == Device::cpu() &&
      !detail::uses_callers_allocator(DeviceType::cpu)) {
    void* data = nullptr;
    Storage storage;
    storage.block_ = std::allocate_shared<detail::StorageBlock>(
        WithElements<detail::StorageBlock>(bytes, &data));
    storage.block_->data = static_cast<std::byte*>(data);
    storage.bytes_ = bytes;
    return storage;
  }
  std::shared_ptr<void> block = detail::allocate_block(device, bytes);
  void* data = block.get();
  return borrow(data, bytes, device, std::move(block));
}

Storage Storage::borrow(void* data, std::int64_t bytes, Device device,
                        std::shared_ptr<void> owner) {
  if (bytes < 0) detail::fail<ValueError>("Storage", "the size ", bytes, " is negative");
  if (data == nullptr && bytes > 0) {
    detail::fail<ValueError>("Storage", "a null pointer cannot hold ", bytes, " bytes");
  }
  Storage storage;
  storage.block_ = std::make_shared<detail::StorageBlock>();
  storage.block_->data = static_cast<std::byte*>(data);
  storage.block_->owner = std::move(owner);
  storage.bytes_ = bytes;
  storage.device_ = device;
  return storage;
}

}  // namespace stridemesh
