#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/compute/reduce_plan.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// It pays to transpose a tile rather than to run vectors along a shorter loop.
constexpr std::int64_t kShortestVectorLoop = 16;
/// Within a tile, terms are added one after another. These bound the rounding error of that.
constexpr std::int64_t kLongestFoldedRow = 2048;
constexpr std::int64_t kMostFoldedRows = 33;

/// Loops that repeat one element come last.
std::uint64_t input_pitch(const Loop& loop) { return std::abs(loop.strides[1]) - std::uint64_t{1}; }

/// The innermost loop that is long enough for vectors, or else the longest.
bool suits_vectors_better(const Loop& a, const Loop& b) {
  if (std::min(a.size, b.size) < kShortestVectorLoop) return a.size > b.size;
  return input_pitch(a) < input_pitch(b);
}

void limit_extent(LoopPieces& pieces, std::int64_t most) {
  const std::int64_t size = pieces.first().size;
  pieces.extent = std::clamp<std::int64_t>(most, 1, size);
  pieces.per_loop = ceil_div(size, pieces.extent);
  pieces.count = pieces.walk.count() / size * pieces.per_loop;
}

}  // namespace

LoopPieces::Piece LoopPieces::operator[](std::int64_t index) const {
  const std::int64_t begin = (index < per_loop ? index : index % per_loop) * extent;
  Piece piece{begin * first().strides[0], begin * first().strides[1], begin,
              std::min(extent, first().size - begin)};
  std::int64_t rest = index < per_loop ? 0 : index / per_loop;
  for (std::size_t d = 1; rest > 0; ++d) {
    const Loop& loop = walk.loops[d];
    piece.out += rest % loop.size * loop.strides[0];
    piece.in += rest % loop.size * loop.strides[1];
    rest /= loop.size;
  }
  return piece;
}

ReducePlan plan_reduction(const DenseTensor& out, const DenseTensor& in, DType carried) {
  ReducePlan plan;
  auto& kept = plan.kept.walk.loops;
  auto& reduced = plan.reduced.walk.loops;
  for (int d = in.ndim() - 1; d >= 0; --d) {
    const bool is_kept = out.shape()[d] > 1;
    const Loop loop{in.shape()[d],
                    {is_kept ? out.strides()[d] : 0, in.strides()[d] * element_size(in.dtype())}};
    auto& loops = is_kept ? kept : reduced;
    const auto is_outer = [&](const Loop& other) { return input_pitch(other) > input_pitch(loop); };
    loops.insert(std::find_if(loops.begin(), loops.end(), is_outer), loop);
  }
  merge_loops(plan.kept.walk);
  merge_loops(plan.reduced.walk);

  const auto best_kept = std::min_element(kept.begin(), kept.end(), suits_vectors_better);
  const auto best_reduced = std::min_element(reduced.begin(), reduced.end(), suits_vectors_better);
  plan.along_reduced = suits_vectors_better(*best_reduced, *best_kept);
  const auto vectors = plan.along_reduced ? best_reduced : best_kept;
  std::rotate(plan.along_reduced ? reduced.begin() : kept.begin(), vectors, vectors + 1);

  const std::int64_t size = element_size(carried);
  const std::int64_t tile = std::min(thresholds().tile, kMaxTileBytes) / size;
  const std::int64_t results = std::min({kMaxResults, kMaxResultBytes / size, tile});
  if (plan.along_reduced) {
    // Kept elements that lie between the reduced ones share their tile, to be read only once.
    const bool interleaved = input_pitch(kept[0]) < input_pitch(reduced[0]);
    const std::int64_t rows = interleaved ? std::min(kept[0].size, kShortestVectorLoop) : 1;
    limit_extent(plan.reduced, std::min(kLongestFoldedRow, tile / rows));
    // Whole rows go together. Longer ones go alone, so that memory is read in order.
    const bool alone = plan.reduced.per_loop > 1;
    limit_extent(plan.kept, alone ? rows : std::min(results, tile / plan.reduced.extent));
  } else {
    const bool packs = in.dtype() != carried || kept[0].strides[1] != size;
    limit_extent(plan.reduced, packs ? std::min(kShortestVectorLoop, tile) : kMostFoldedRows);
    limit_extent(plan.kept, packs ? std::min(results, tile / plan.reduced.extent) : results);
  }
  return plan;
}

}  // namespace stridemesh::detail::cpu
