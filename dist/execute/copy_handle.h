#pragma once

#include <functional>
#include <utility>

namespace stridemesh {
namespace detail {
/// Blocks until some moves have ended, and throws what they threw.
struct MoveWaiter {
  std::function<void()> wait;
};
}  // namespace detail

/// Copies in flight. An op that writes a source or uses a target first waits for them. The
/// destructor waits too, but reports no error.
class [[nodiscard]] CopyHandle {
 public:
  CopyHandle() = default;
  /// @private
  explicit CopyHandle(detail::MoveWaiter waiter) : wait_(std::move(waiter.wait)) {}
  /// @private
  CopyHandle(CopyHandle&& other) noexcept : wait_(std::exchange(other.wait_, nullptr)) {}
  /// Waits for the copies that this handle had, and takes over those of `other`.
  CopyHandle& operator=(CopyHandle&& other) noexcept {
    CopyHandle replaced(std::move(other));
    std::swap(wait_, replaced.wait_);
    return *this;
  }
  ~CopyHandle() {
    try {
      wait();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody reads the result.
    }
  }

  /// Waits for the copies, and throws their error if they failed. On a GPU it orders the current
  /// stream behind them, and does not wait for the device.
  void wait() {
    if (wait_) wait_();
    wait_ = nullptr;
  }

 private:
  std::function<void()> wait_;
};

}  // namespace stridemesh
