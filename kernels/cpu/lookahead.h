#pragma once

// Hardware prefetchers cannot follow a tile's many short runs. So the work on each tile fetches
// the next one, a few lines at a time, which keeps memory and arithmetic busy together.

#include <vector>

#include <stridemesh/kernels/cpu/write_behind.h>

namespace stridemesh::detail::cpu {

/// Cache lines of a tile. Each entry is an offset from an operand's pointer, with the number of
/// the operand in its low bits.
using LineList = std::vector<std::uintptr_t>;

/// The lines that the work on `tile` waits for. Of a streamed output, those are only the lines
/// that it writes in part.
LineList lines_of(const LoopPlan& tile, bool streamed);

class Lookahead {
 public:
  /// Fetches nothing.
  Lookahead() = default;

  /// Spreads `lines` of the tile at `next` over `work` bytes of calls to advance(), which also keep
  /// `behind` going, if there is one.
  Lookahead(const LineList& lines, const Pointers& next, std::int64_t work,
            WriteBehind* behind = nullptr)
      : line_(lines.data()),
        end_(lines.data() + lines.size()),
        rate_(static_cast<std::int64_t>(lines.size() << kFractionBits) / work + 1),
        next_(next),
        behind_(behind) {}

  bool is_active() const { return line_ != end_; }

  /// Reports that `bytes` were written.
  void advance(std::int64_t bytes) {
    if (is_active()) keep_pace(bytes);
  }

  void finish() { fetch(end_ - line_); }

 private:
  static constexpr int kFractionBits = 16;

  void keep_pace(std::int64_t bytes);
  void fetch(std::int64_t count);

  const std::uintptr_t* line_ = nullptr;
  const std::uintptr_t* end_ = nullptr;
  std::int64_t rate_ = 0;  // Lines per byte, in fixed point.
  std::int64_t owed_ = 0;
  Pointers next_{};
  WriteBehind* behind_ = nullptr;
};

/// Calls `work(pointers, count)` on stretches of loop `along`, at each position of the loops from
/// `outer` on. A step of that loop writes `step_bytes`. Stretches are short while `ahead` has work.
template <class Work>
void for_each_stretch(const LoopPlan& plan, std::size_t along, std::size_t outer,
                      std::int64_t step_bytes, Lookahead& ahead, const Work& work) {
  constexpr std::int64_t kStretchBytes = 2048;
  const Loop& loop = plan.loops[along];
  // Whole vectors, as a routine's scalar remainder is slow.
  const std::int64_t stretch =
      ahead.is_active() ? (kStretchBytes / step_bytes / kCacheLine + 1) * kCacheLine : loop.size;
  for_each_position(plan, outer, [&](Pointers at) {
    std::int64_t left = loop.size;
    for (; left >= 2 * stretch; left -= stretch) {
      ahead.advance(stretch * step_bytes);
      work(at, stretch);
      step(at, loop, stretch);
    }
    ahead.advance(left * step_bytes);
    work(at, left);
  });
}

}  // namespace stridemesh::detail::cpu
