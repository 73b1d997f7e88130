#include <algorithm>
#include <bit>
#include <cstdlib>

#include <boost/container/small_vector.hpp>

#include <stridemesh/kernels/cpu/copy.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// A call to a vector routine, or to memcpy, pays from this many elements or bytes.
constexpr std::int64_t kShortestVectorRow = 16;
constexpr std::int64_t kLongestPiece = 64;

int log2_of(std::int64_t bytes) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(bytes))) - 1;
}

const Moves& moves_for(const LoopPlan& plan) {
  return simd().moves[log2_of(plan.element_bytes[0])];
}

/// Calls `move(pointers)` for each position outside the first `inner` loops.
template <class Move>
void for_each_row(const LoopPlan& plan, std::size_t inner, Lookahead& ahead, const Move& move) {
  std::int64_t bytes = plan.element_bytes[0];
  for (std::size_t d = 0; d < inner; ++d) bytes *= loop_or_unit(plan, d).size;
  for_each_position(plan, inner, [&](const Pointers& at) {
    ahead.advance(bytes);
    move(at);
  });
}

/// Copies pieces of kWidth bytes or, as two moves that overlap, of up to twice that.
template <std::int64_t kWidth>
void copy_pieces_of(const LoopPlan& plan, Lookahead& ahead) {
  const Loop inner = plan.loops[0];
  const std::int64_t extra = plan.element_bytes[0] - kWidth;
  for_each_row(plan, 1, ahead, [=](const Pointers& at) {
    std::byte* const out = at[0];
    const std::byte* const in = at[1];
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < inner.size; ++i) {
      std::byte* const to = out + i * inner.strides[0];
      const std::byte* const from = in + i * inner.strides[1];
      std::memcpy(to, from, kWidth);
      if (extra != 0) std::memcpy(to + extra, from + extra, kWidth);
    }
  });
}

/// Takes any strides, and elements of any size up to kLongestPiece. Reorders the loops.
void copy_pieces(LoopPlan& plan, Lookahead& ahead) {
  if (plan.loops[0].size < kShortestVectorRow) {
    const auto shorter = [](const Loop& a, const Loop& b) { return a.size < b.size; };
    std::swap(plan.loops[0], *std::max_element(plan.loops.begin(), plan.loops.end(), shorter));
  }
  static constexpr std::array kByWidth{copy_pieces_of<1>, copy_pieces_of<2>,  copy_pieces_of<4>,
                                       copy_pieces_of<8>, copy_pieces_of<16>, copy_pieces_of<32>,
                                       copy_pieces_of<64>};
  kByWidth[log2_of(plan.element_bytes[0])](plan, ahead);
}

void copy_runs(LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t bytes = plan.loops[0].size * plan.element_bytes[0];
  if (bytes > kLongestPiece || plan.loops.size() == 1) {
    for_each_row(plan, 1, ahead, [&](const Pointers& at) { std::memcpy(at[0], at[1], bytes); });
    return;
  }
  plan.element_bytes[0] = plan.element_bytes[1] = bytes;
  plan.loops.erase(plan.loops.begin());
  copy_pieces(plan, ahead);
}

/// How many elements apart a stride puts its elements, if split and merge take that. Else 0.
int ways_of(std::int64_t stride, std::int64_t size) {
  return stride >= 2 * size && stride <= kMaxPlanes * size && stride % size == 0
             ? static_cast<int>(stride / size)
             : 0;
}

/// Contiguous output rows, from rows that run backwards, repeat one element or have a small step.
bool try_vector_rows(const LoopPlan& plan, Lookahead& ahead) {
  const std::int64_t size = plan.element_bytes[0];
  const Loop& row = plan.loops[0];
  if (row.strides[0] != size || row.size < kShortestVectorRow) return false;
  const Moves& moves = moves_for(plan);
  if (row.strides[1] == 0 || row.strides[1] == -size) {
    const auto move = row.strides[1] == 0 ? moves.repeat : moves.reverse;
    for_each_row(plan, 1, ahead, [&](const Pointers& at) { move(at[0], at[1], row.size); });
    return true;
  }
  const int ways = ways_of(row.strides[1], size);
  if (ways == 0) return false;
  for_each_row(plan, 1, ahead,
               [&](const Pointers& at) { moves.split({at[0]}, at[1], ways, row.size); });
  return true;
}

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
  const Moves& moves = moves_for(plan);
  if (const int ways = ways_of(down.strides[1], size);
      across.size <= ways && down.size >= kShortestVectorRow) {
    for_each_row(plan, 2, ahead, [&](const Pointers& at) {
      moves.split(planes_at(at[0], across.size, across.strides[0]), at[1], ways, down.size);
    });
    return true;
  }
  if (const int ways = ways_of(across.strides[0], size);
      down.size == ways && across.size >= kShortestVectorRow) {
    for_each_row(plan, 2, ahead, [&](const Pointers& at) {
      moves.merge(at[0], planes_at(at[1], ways, down.strides[1]), ways, across.size);
    });
    return true;
  }
  return false;
}

using Offsets = boost::container::small_vector<std::int64_t, 512>;

/// Repeats the offsets for each step of a further loop.
void extend(Offsets& offsets, std::int64_t size, std::int64_t stride) {
  const std::int64_t count = std::ssize(offsets);
  offsets.resize(count * size, boost::container::default_init);
  std::int64_t* const table = offsets.data();
  for (std::int64_t j = 0; j < count; ++j) {
    const std::int64_t first = table[j];
    for (std::int64_t i = 1; i < size; ++i) table[i * count + j] = first + i * stride;
  }
}

/// Moves a loop that continues the contiguous rows of `operand` out of the plan, and into the list
/// of the other operand's rows.
bool absorb_loop(LoopPlan& plan, int operand, Offsets& other_rows) {
  const std::int64_t row_bytes = std::ssize(other_rows) * plan.element_bytes[0];
  const auto found = std::find_if(plan.loops.begin(), plan.loops.end(), [&](const Loop& loop) {
    return std::abs(loop.strides[operand]) == row_bytes;
  });
  if (found == plan.loops.end()) return false;
  if (operand == 1) read_forwards(plan, *found);
  extend(other_rows, found->size, found->strides[1 - operand]);
  plan.loops.erase(found);
  return true;
}

/// Each side's rows take in every loop that continues them, so short dims still fill vectors.
void copy_transposed(LoopPlan& plan, Lookahead& ahead) {
  Offsets in_rows{0};
  Offsets out_rows{0};
  extend(in_rows, plan.loops[0].size, plan.loops[0].strides[1]);
  extend(out_rows, plan.loops[1].size, plan.loops[1].strides[0]);
  plan.loops.erase(plan.loops.begin(), plan.loops.begin() + 2);
  while (absorb_loop(plan, 0, in_rows) || absorb_loop(plan, 1, out_rows)) {
  }
  const auto transpose = moves_for(plan).transpose;
  for_each_position(plan, 0, [&](const Pointers& at) {
    transpose({at[0], at[1], {out_rows.data(), out_rows.size()}, {in_rows.data(), in_rows.size()}},
              ahead);
  });
}

class CopyKernel final : public TileKernel {
 public:
  void run(const LoopPlan& tile, Lookahead& ahead) const override { copy_tile(tile, ahead); }
  bool is_copy() const override { return true; }
};

}  // namespace

void copy(const LoopPlan& plan) { run_tiled(plan, CopyKernel()); }

void copy_tile(const LoopPlan& tile, Lookahead& ahead) {
  CopyPlan plan = plan_copy(tile);
  switch (plan.kind) {
    case CopyClass::runs:
      return copy_runs(plan, ahead);
    case CopyClass::interleave:
    case CopyClass::transpose:
      read_forwards(plan, plan.loops[1]);
      if (!try_interleave(plan, ahead)) copy_transposed(plan, ahead);
      return;
    case CopyClass::reversed:
    case CopyClass::general:
      if (!try_vector_rows(plan, ahead)) copy_pieces(plan, ahead);
      return;
  }
}

}  // namespace stridemesh::detail::cpu
