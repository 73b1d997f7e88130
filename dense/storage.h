#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <stridemesh/dense/device.h>

namespace stridemesh {

/// A shared handle on a block of bytes on one device. Default-constructed, it has no block.
class Storage {
 public:
  Storage() = default;

  /// Uninitialised memory from the device's pool.
  static Storage allocate(std::int64_t bytes, Device device = {});

  /// The caller's memory. `owner` is kept until the last tensor on it dies; without one, the
  /// caller keeps the memory alive.
  static Storage borrow(void* data, std::int64_t bytes, Device device = {},
                        std::shared_ptr<void> owner = {});

  explicit operator bool() const { return bytes_ >= 0; }
  std::byte* data() const { return data_.get(); }
  std::int64_t nbytes() const { return bytes_ < 0 ? 0 : bytes_; }
  Device device() const { return device_; }

 private:
  std::shared_ptr<std::byte> data_;
  std::int64_t bytes_ = -1;
  Device device_;
};

}  // namespace stridemesh
