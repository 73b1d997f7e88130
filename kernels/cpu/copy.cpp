#include <algorithm>
#include <bit>
#include <cstdlib>

#include <stridemesh/kernels/cpu/copy.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/cpu/transpose.h>

namespace stridemesh::detail::cpu {
namespace {

/// A call to memcpy pays for longer runs.
constexpr std::int64_t kLongestPiece = 1024;
constexpr std::int64_t kShortestInnerLoop = 6;

/// Takes any strides, and elements of any size. Reorders the loops.
void copy_pieces(LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t bytes = plan.element_bytes[0];
  const bool takes_one_move = std::has_single_bit(static_cast<std::uint64_t>(bytes));
  if (try_shuffle(plan, takes_one_move ? 2 * bytes : bytes, ahead)) return;
  if (plan.loops[0].size < kShortestInnerLoop && bytes < kCacheLine) {
    const auto shorter = [](const Loop& a, const Loop& b) { return a.size < b.size; };
    std::swap(plan.loops[0], *std::max_element(plan.loops.begin(), plan.loops.end(), shorter));
  }
  const PieceLoops pieces{bytes, plan.loops[0], loop_or_unit(plan, 1)};
  const auto copy = simd().copy_pieces;
  for_each_position(plan, 2, [&](const Pointers& at) { copy(at[0], at[1], pieces, ahead); });
}

void copy_runs(LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t size = plan.element_bytes[0];
  const std::int64_t bytes = plan.loops[0].size * size;
  if (bytes > kLongestPiece || plan.loops.size() == 1) {
    return for_each_stretch(plan, 0, 1, size, ahead, [&](const Pointers& at, std::int64_t count) {
      std::memcpy(at[0], at[1], count * size);
    });
  }
  plan.element_bytes[0] = plan.element_bytes[1] = bytes;
  plan.loops.erase(plan.loops.begin());
  copy_pieces(plan, ahead);
}

/// Contiguous output rows, from rows that run backwards, repeat one element or have a small step.
bool try_vector_rows(const LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t size = plan.element_bytes[0];
  const Loop& row = plan.loops[0];
  if (row.strides[0] != size || row.size < kShortestVectorRow) return false;
  const Moves& moves = moves_of(size);
  if (row.strides[1] == 0 || row.strides[1] == -size) {
    const auto move = row.strides[1] == 0 ? moves.repeat : moves.reverse;
    for_each_stretch(plan, 0, 1, size, ahead,
                     [&](const Pointers& at, std::int64_t count) { move(at[0], at[1], count); });
    return true;
  }
  const int ways = ways_of(row.strides[1], size);
  if (ways == 0) return false;
  for_each_stretch(plan, 0, 1, size, ahead, [&](const Pointers& at, std::int64_t count) {
    moves.split({at[0]}, at[1], ways, count);
  });
  return true;
}

bool starts_on_lines(const LoopPlan& plan) {
  auto bits = reinterpret_cast<std::intptr_t>(plan.data[0]);
  for (std::size_t d = 1; d < plan.loops.size(); ++d) bits |= plan.loops[d].strides[0];
  return bits % kCacheLine == 0;
}

/// Whether the output can be written in whole cache lines, but for the ends of long runs.
bool fills_lines(const CopyPlan& plan) {
  const std::int64_t row_bytes = plan.loops[0].size * plan.element_bytes[0];
  const bool is_aligned = row_bytes % kCacheLine == 0 && starts_on_lines(plan);
  if (plan.kind == CopyClass::runs) {
    // Runs that meet inside a line must be joined in a buffer first.
    return is_aligned || loop_or_unit(plan, 1).strides[0] != row_bytes;
  }
  return (plan.kind == CopyClass::transpose || plan.kind == CopyClass::interleave) && is_aligned &&
         plan.loops[1].size * plan.element_bytes[0] >= kCacheLine;
}

class CopyKernel final : public TileKernel {
 public:
  void run(const LoopPlan& tile, Lookahead& ahead) const override { copy_tile(tile, ahead); }

  bool runs_plainly(const LoopPlan& plan, bool fits_cache) const override {
    if (plan_copy(plan).kind != CopyClass::general) return fits_cache;
    const Loop& row = plan.loops[0];
    const std::int64_t pitch = std::abs(row.strides[1]);
    // Only a small tile would still hold the lines that such a loop comes back to.
    const auto comes_back = [&](const Loop& loop) { return std::abs(loop.strides[1]) < pitch; };
    if (std::any_of(plan.loops.begin(), plan.loops.end(), comes_back)) return false;
    // Long rows with a step are mostly reads, which the hardware fetches best by itself.
    const std::int64_t step = std::max(pitch, row.strides[0]);
    return fits_cache || (step > plan.element_bytes[0] && row.size * step >= kShortestFollowed);
  }

  bool can_stream(const LoopPlan& tile) const override { return fills_lines(plan_copy(tile)); }

  void stream(const LoopPlan& tile, Lookahead& ahead) const override {
    CopyPlan plan = plan_copy(tile);
    if (!fills_lines(plan)) return copy_tile(tile, ahead);
    if (plan.kind != CopyClass::runs) return copy_transposed(tile, plan, true, ahead);
    const std::int64_t bytes = plan.loops[0].size * plan.element_bytes[0];
    const auto stream_row = simd().stream;
    for_each_position(plan, 1, [&](const Pointers& at) { stream_row(at[0], at[1], bytes, ahead); });
  }
};

/// Steps `first` up to `end` of the innermost loop.
LoopPlan part_of_rows(LoopPlan plan, std::int64_t first, std::int64_t end) {
  step(plan.data, plan.loops[0], first);
  plan.loops[0].size = end - first;
  if (end > first) merge_loops(plan);
  return plan;
}

}  // namespace

void copy(const LoopPlan& plan) {
  const std::int64_t size = plan.element_bytes[0];
  const Loop& row = plan.loops[0];
  // Long rows that all start at one place within a line, as in an array from malloc, can be
  // transposed straight into memory once their ends are cut off.
  if (plan.count() * size >= thresholds().stream && row.size * size >= 16 * kCacheLine) {
    const std::int64_t line = kCacheLine / size;
    const std::int64_t head =
        (-reinterpret_cast<std::intptr_t>(plan.data[0]) & (kCacheLine - 1)) / size;
    const std::int64_t tail = row.size - (row.size - head) % line;
    const CopyPlan body = plan_copy(part_of_rows(plan, head, tail));
    if (body.kind == CopyClass::transpose && fills_lines(body)) {
      for (const auto& [first, end] : {std::pair{head, tail}, {0, head}, {tail, row.size}}) {
        run_tiled(part_of_rows(plan, first, end), CopyKernel());
      }
      return;
    }
  }
  run_tiled(plan, CopyKernel());
}

void copy_tile(const LoopPlan& tile, Lookahead& ahead) {
  CopyPlan plan = plan_copy(tile);
  switch (plan.kind) {
    case CopyClass::runs:
      return copy_runs(plan, ahead);
    case CopyClass::interleave:
    case CopyClass::transpose:
      return copy_transposed(tile, plan, false, ahead);
    case CopyClass::reversed:
    case CopyClass::general:
      if (!try_vector_rows(plan, ahead)) copy_pieces(plan, ahead);
      return;
  }
}

}  // namespace stridemesh::detail::cpu
