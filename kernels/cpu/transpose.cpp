#include <algorithm>
#include <bit>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/transpose.h>

namespace stridemesh::detail::cpu {
namespace {

void read_forwards(LoopPlan& plan, Loop& loop) {
  if (loop.strides[1] >= 0) return;
  step(plan.data, loop, loop.size - 1);
  for (std::int64_t& stride : loop.strides) stride = -stride;
}

Planes planes_at(std::byte* first, std::int64_t count, std::int64_t stride) {
  Planes planes{};
  for (std::int64_t p = 0; p < count; ++p) planes[p] = first + p * stride;
  return planes;
}

/// Between packed groups of at most four elements and as many planes.
bool try_interleave(const LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t size = plan.element_bytes[0];
  const Loop& down = plan.loops[0];
  const Loop& across = plan.loops[1];
  const Moves& moves = moves_of(size);
  if (const int ways = ways_of(down.strides[1], size);
      across.size <= ways && down.size >= kShortestVectorRow) {
    const auto split = [&](const Pointers& at, std::int64_t count) {
      moves.split(planes_at(at[0], across.size, across.strides[0]), at[1], ways, count);
    };
    for_each_stretch(plan, 0, 2, across.size * size, ahead, split);
    return true;
  }
  if (const int ways = ways_of(across.strides[0], size);
      down.size == ways && across.size >= kShortestVectorRow) {
    const auto merge = [&](const Pointers& at, std::int64_t count) {
      moves.merge(at[0], planes_at(at[1], ways, down.strides[1]), ways, count);
    };
    for_each_stretch(plan, 1, 2, ways * size, ahead, merge);
    return true;
  }
  return false;
}

/// The rows of one side of a transpose, one for each step of some loops of the other side's rows.
class RowList {
 public:
  RowList(const Loop& loop, int operand) : operand_(operand), count_(loop.size), loops_{loop} {}

  std::int64_t count() const { return count_; }

  /// Takes a loop out of the plan that continues the other side's rows, if they are still short.
  bool absorb_loop(LoopPlan& plan) {
    const std::int64_t row_bytes = count_ * plan.element_bytes[0];
    const auto found = std::find_if(plan.loops.begin(), plan.loops.end(), [&](const Loop& loop) {
      return std::abs(loop.strides[1 - operand_]) == row_bytes && count_ * loop.size <= kMostListed;
    });
    if (row_bytes >= kLongRow || found == plan.loops.end()) return false;
    if (operand_ == 0) read_forwards(plan, *found);
    count_ *= found->size;
    loops_.push_back(*found);
    plan.loops.erase(found);
    return true;
  }

  RowStarts starts() {
    const bool is_even = loops_.size() == 1;
    std::int64_t listed = 1;
    offsets_[0] = 0;
    for (const Loop& loop : loops_) {
      const std::int64_t end = listed * (is_even ? std::min(loop.size, kCacheLine) : loop.size);
      for (std::int64_t j = 0; j < listed; ++j) {
        std::int64_t offset = offsets_[j];
        for (std::int64_t i = j + listed; i < end; i += listed) {
          offsets_[i] = offset += loop.strides[operand_];
        }
      }
      listed = end;
    }
    return {count_, offsets_.data(), is_even ? loops_[0].strides[operand_] : 0};
  }

 private:
  static constexpr std::int64_t kLongRow = 512;
  static constexpr std::int64_t kMostListed = 2048;

  int operand_;
  std::int64_t count_;
  decltype(LoopPlan::loops) loops_;
  std::array<std::int64_t, kMostListed> offsets_;
};

}  // namespace

void copy_transposed(const LoopPlan& tile, CopyPlan& plan, bool streams, Lookahead& ahead) {
  const std::int64_t size = plan.element_bytes[0];
  read_forwards(plan, plan.loops[1]);
  const bool fills_vectors = std::max(plan.loops[0].size, plan.loops[1].size) * size >= kCacheLine;
  if (!streams && fills_vectors && try_interleave(plan, ahead)) return;

  // Each side's rows take in the loops that continue them, so that short dims still fill vectors.
  RowList in_rows(plan.loops[0], 1);
  RowList out_rows(plan.loops[1], 0);
  plan.loops.erase(plan.loops.begin(), plan.loops.begin() + 2);
  for (bool grew = true; grew;) {
    const bool in_first = in_rows.count() < out_rows.count();
    grew = (in_first ? in_rows : out_rows).absorb_loop(plan) ||
           (in_first ? out_rows : in_rows).absorb_loop(plan);
  }
  // The shorter side's rows take about as long as two windows of a shuffle each, or as one where
  // the other side fills vectors.
  const std::int64_t shorter = std::min(in_rows.count(), out_rows.count()) * size;
  const std::int64_t longer = std::max(in_rows.count(), out_rows.count()) * size;
  const auto row_bytes = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(shorter));
  const std::int64_t windows = shorter >= 16 && longer >= kCacheLine ? 1 : 2;
  if (shorter < kCacheLine && try_shuffle(tile, ceil_div(row_bytes, windows), ahead)) return;

  Transpose job{{}, {}, out_rows.starts(), in_rows.starts(), loop_or_unit(plan, 0), streams};
  const auto transpose = moves_of(size).transpose;
  for_each_position(plan, 1, [&](const Pointers& at) {
    job.out = at[0];
    job.in = at[1];
    transpose(job, ahead);
  });
}

}  // namespace stridemesh::detail::cpu
