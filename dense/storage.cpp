#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/storage.h>

namespace stridemesh {

Storage Storage::allocate(std::int64_t bytes, Device device) {
  if (bytes < 0) detail::fail<ValueError>("Storage", "the size ", bytes, " is negative");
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
