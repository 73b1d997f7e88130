#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <stridemesh/dense/device.h>
#include <stridemesh/dense/differentiable.h>

namespace stridemesh {
namespace detail {

/// Addresses that work in the background reads or writes. See in_flight.h.
struct BackgroundUse {
  struct Work;

  std::int64_t begin;
  std::int64_t end;
  bool writes;
  std::shared_ptr<Work> work;
};

/// What all handles on one storage share.
struct StorageBlock {
  std::byte* data = nullptr;
  std::atomic<std::uint64_t> version = 0;
  std::shared_ptr<void> owner;
  /// For a language binding whose framework shares the memory. Between ops the binding sets `data`
  /// to where the framework has moved it, and tells each side of the other's writes.
  std::shared_ptr<void> binding;
  std::vector<BackgroundUse> background_uses;
  std::atomic<bool> is_in_flight = false;  ///< Whether there are any.
  StorageGradSlot grad;
};

}  // namespace detail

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

  /// Whether it has a block.
  explicit operator bool() const { return block_ != nullptr; }
  /// The block has nbytes() bytes at data(), in the memory of device().
  std::byte* data() const { return block_ ? block_->data : nullptr; }
  std::int64_t nbytes() const { return bytes_; }
  Device device() const { return device_; }

  /// Grows with every op that writes through any view of this storage, by one or more.
  std::uint64_t version() const {
    return block_ ? block_->version.load(std::memory_order_relaxed) : 0;
  }
  /// Ops call it on their targets. So does a program that writes through a pointer.
  void declare_write() const {
    if (block_) block_->version.fetch_add(1, std::memory_order_relaxed);
  }

  /// @private
  Storage without_memory() const {
    Storage result;
    result.bytes_ = bytes_;
    result.device_ = device_;
    return result;
  }

  /// @private
  detail::StorageBlock* block() const { return block_.get(); }

 private:
  std::shared_ptr<detail::StorageBlock> block_;
  std::int64_t bytes_ = 0;
  Device device_;
};

}  // namespace stridemesh
