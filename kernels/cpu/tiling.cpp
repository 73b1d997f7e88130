#include <algorithm>
#include <cstdlib>
#include <memory>

#include <omp.h>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tile_shape.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// Shorter runs are mostly lines written in part, which must be read anyway.
constexpr std::int64_t kShortestStreamed = 4 * kCacheLine;

std::byte* thread_buffer(int slot) {
  struct alignas(kCacheLine) Buffer {
    std::array<std::byte, 2 * kMaxTileBytes> bytes;
  };
  thread_local std::array<std::unique_ptr<Buffer>, kMaxOperands + 2> buffers;
  if (!buffers[slot]) buffers[slot] = std::make_unique_for_overwrite<Buffer>();
  return buffers[slot]->bytes.data();
}

/// How many bytes at a time the operand is contiguous, in the order of the loops.
std::int64_t contiguous_bytes(const LoopPlan& tile, int operand) {
  std::int64_t bytes = tile.element_bytes[operand];
  for (const Loop& loop : tile.loops) {
    if (loop.size > 1 && loop.strides[operand] != bytes) break;
    bytes *= loop.size;
  }
  return bytes;
}

enum class Writes : std::uint8_t {
  cached,
  streamed,  ///< The kernel itself bypasses the cache.
  staged,    ///< The kernel fills a buffer, which is then streamed.
};

Writes choose_writes(const LoopPlan& plan, const LoopPlan& tile, const TileKernel& kernel) {
  const bool in_place = std::count(plan.data.begin(), plan.data.end(), plan.data[0]) > 1;
  if (in_place || plan.count() * plan.element_bytes[0] < thresholds().stream) return Writes::cached;
  if (contiguous_bytes(tile, 0) < kShortestStreamed) return Writes::cached;
  return kernel.can_stream(tile) ? Writes::streamed : Writes::staged;
}

bool has_short_runs(const LoopPlan& tile) {
  for (int k = 0; k < tile.operands; ++k) {
    const Footprint footprint = footprint_of(tile, k);
    if (footprint.run_bytes < kShortestFollowed && !footprint.outer.empty()) return true;
  }
  return false;
}

TileBytes tile_bytes(bool is_plain) {
  const std::int64_t cached = thresholds().cached_tile;
  const std::int64_t usual = std::min(thresholds().tile, kMaxTileBytes);
  return is_plain ? TileBytes{cached, cached, cached} : TileBytes{usual / 2, usual, 2 * usual};
}

class TiledJob {
 public:
  TiledJob(const LoopPlan& plan, const TileKernel& kernel, std::int64_t bytes, bool is_plain)
      : plan_(plan),
        kernel_(kernel),
        full_(first_tile(plan, tile_bytes(is_plain))),
        order_(tile_order(full_)),
        writes_(is_plain ? Writes::cached : choose_writes(plan, full_, kernel)) {
    for (std::size_t d = 0; d < plan.loops.size(); ++d) {
      grid_.push_back(ceil_div(plan.loops[d].size, full_.loops[d].size));
    }
    if (streams() || (!is_plain && bytes >= thresholds().prefetch && has_short_runs(full_))) {
      lines_ = lines_of(full_, streams());
    }
  }

  /// Runs one of `parts` equal shares of the tiles.
  void run(int part, int parts, Interruption& interruption) const {
    const std::int64_t share = ceil_div(grid_.product(), parts);
    const std::int64_t begin = part * share;
    const std::int64_t end = std::min(begin + share, grid_.product());
    Dims index = grid_;
    std::int64_t rest = begin;
    for (const std::size_t d : order_) {
      index[d] = rest % grid_[d];
      rest /= grid_[d];
    }
    const std::int64_t work = full_.count() * plan_.element_bytes[0];
    WriteBehind behind;
    WriteBehind* const staged = writes_ == Writes::staged ? &behind : nullptr;
    for (std::int64_t t = begin; t < end && !interruption.is_due(); ++t) {
      const LoopPlan tile = tile_at(index);
      for (const std::size_t d : order_) {
        if (++index[d] < grid_[d]) break;
        index[d] = 0;
      }
      Lookahead ahead =
          t + 1 < end ? Lookahead(lines_, origin_at(index), work, staged) : Lookahead();
      switch (writes_) {
        case Writes::cached:
          kernel_.run(tile, ahead);
          break;
        case Writes::streamed:
          kernel_.stream(tile, ahead);
          break;
        case Writes::staged:
          behind.start(stage(tile, thread_buffer(kMaxOperands + static_cast<int>(t % 2)), ahead));
          break;
      }
      ahead.finish();
    }
    if (!streams()) return;
    behind.finish();
    simd().end_streaming();
  }

 private:
  bool streams() const { return writes_ != Writes::cached; }

  Pointers origin_at(const Dims& index) const {
    Pointers at = plan_.data;
    for (int d = 0; d < index.ndim(); ++d) step(at, full_.loops[d], index[d] * full_.loops[d].size);
    return at;
  }

  LoopPlan tile_at(const Dims& index) const {
    LoopPlan tile = full_;
    tile.data = origin_at(index);
    for (int d = 0; d < index.ndim(); ++d) {
      std::int64_t& size = tile.loops[d].size;
      size = std::min(size, plan_.loops[d].size - index[d] * size);
    }
    merge_loops(tile);
    return tile;
  }

  /// Computes the tile into `buffer`, and returns the copy from there to its place.
  LoopPlan stage(const LoopPlan& tile, std::byte* buffer, Lookahead& ahead) const {
    LoopPlan staged = tile;
    move_to_buffer(staged, 0, buffer);
    LoopPlan flush = copy_between(tile, 0, staged, 0);
    merge_loops(staged);
    kernel_.run(staged, ahead);
    return flush;
  }

  const LoopPlan& plan_;
  const TileKernel& kernel_;
  LoopPlan full_;
  LoopOrder order_;
  Writes writes_;
  Dims grid_;  // How many tiles each loop has.
  LineList lines_;
};

}  // namespace

Thresholds& thresholds() {
  static Thresholds values;
  return values;
}

int threads_for(std::int64_t bytes) {
  const std::int64_t wanted = bytes / thresholds().per_thread;
  if (wanted < 2 || thread_was_forked()) return 1;
  return static_cast<int>(std::min<std::int64_t>(wanted, omp_get_max_threads()));
}

void run_tiled(const LoopPlan& plan, const TileKernel& kernel) {
  const std::int64_t bytes =
      plan.count() * *std::max_element(plan.element_bytes.begin(), plan.element_bytes.end());
  if (bytes == 0) return;
  Lookahead none;
  if (bytes <= std::min(thresholds().tile, kMaxTileBytes)) return kernel.run(plan, none);
  const bool is_plain = kernel.runs_plainly(plan, bytes < thresholds().stream);
  if (is_plain && bytes <= thresholds().cached_tile) return kernel.run(plan, none);
  const TiledJob job(plan, kernel, bytes, is_plain);
  const int threads = threads_for(bytes);
  Interruption interruption;
  for_each_task(threads, threads, interruption,
                [&](std::int64_t /*task*/, int part) { job.run(part, threads, interruption); });
}

std::byte* operand_buffer(int operand) { return thread_buffer(operand); }

void move_to_buffer(LoopPlan& tile, int operand, std::byte* buffer) {
  tile.data[operand] = buffer;
  std::int64_t stride = tile.element_bytes[operand];
  for (Loop& loop : tile.loops) {
    loop.strides[operand] = stride;
    stride *= loop.size;
  }
}

LoopPlan copy_between(const LoopPlan& target, int to, const LoopPlan& source, int from) {
  const std::int64_t size = target.element_bytes[to];
  LoopPlan copy{2, {target.data[to], source.data[from]}, {size, size}, {}};
  for (std::size_t d = 0; d < target.loops.size(); ++d) {
    const Loop& loop = target.loops[d];
    copy.loops.push_back({loop.size, {loop.strides[to], source.loops[d].strides[from]}});
  }
  merge_loops(copy);
  return copy;
}

}  // namespace stridemesh::detail::cpu
