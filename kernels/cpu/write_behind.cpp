#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/write_behind.h>

namespace stridemesh::detail::cpu {

void WriteBehind::start(const LoopPlan& copy) {
  finish();
  rows_ = copy;
  row_bytes_ = copy.element_bytes[0];
  // A last tile may be a sliver, with rows of one element.
  if (const Loop& inner = copy.loops[0];
      inner.strides[0] == row_bytes_ && inner.strides[1] == row_bytes_) {
    row_bytes_ *= inner.size;
    rows_.loops.erase(rows_.loops.begin());
  }
  is_busy_ = true;
  owed_ = 0;
}

void WriteBehind::finish() {
  owed_ = INT32_MAX;
  stream_owed();
}

void WriteBehind::stream_owed() {
  const auto stream = simd().stream;
  Lookahead none;
  while (is_busy_ && owed_ > 0) {
    // A stop inside a line would make two partial writes of it.
    const auto address = reinterpret_cast<std::intptr_t>(rows_.data[0] + done_);
    const std::int64_t bytes =
        std::min(owed_ + (-(address + owed_) & (kCacheLine - 1)), row_bytes_ - done_);
    stream(rows_.data[0] + done_, rows_.data[1] + done_, bytes, none);
    owed_ -= bytes;
    done_ += bytes;
    if (done_ < row_bytes_) continue;
    done_ = 0;
    is_busy_ = next_position(rows_, 0, position_, rows_.data);
  }
  if (!is_busy_) owed_ = 0;
}

}  // namespace stridemesh::detail::cpu
