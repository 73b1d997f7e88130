#pragma once

// Streams a finished tile out of its buffer, a little at a time while the next is computed. All at
// once, the core would wait for memory, and then memory for the core.

#include <stridemesh/kernels/cpu/walk.h>

namespace stridemesh::detail::cpu {

class WriteBehind {
 public:
  /// Finishes the copy before, and takes on this one.
  void start(const LoopPlan& copy);

  /// Streams about `bytes` more.
  void advance(std::int64_t bytes) {
    owed_ += bytes;
    if (owed_ >= kBurst) stream_owed();
  }

  void finish();

 private:
  static constexpr std::int64_t kBurst = 8 * kCacheLine;

  void stream_owed();

  LoopPlan rows_;  // Without the loop along a row. Its pointers are those of the current row.
  Position position_{};
  std::int64_t row_bytes_ = 0;
  std::int64_t done_ = 0;  // Of the current row.
  std::int64_t owed_ = 0;
  bool is_busy_ = false;
};

}  // namespace stridemesh::detail::cpu
