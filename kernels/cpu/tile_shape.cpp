#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <optional>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/tile_shape.h>

namespace stridemesh::detail::cpu {
namespace {

/// Runs this long cost no more per byte than longer ones.
constexpr std::int64_t kLongRun = 2048;
/// Memory delivers shorter runs so slowly that a tile twice the size is better.
constexpr std::int64_t kShortRun = 8 * kCacheLine;
/// Several steps of a shorter stride end up in one run.
constexpr std::int64_t kShortStride = 4 * kCacheLine;

/// The loops that move the operand, shortest step first.
LoopOrder order_of(const LoopPlan& plan, int operand) {
  const auto pitch = [&](std::size_t d) { return std::abs(plan.loops[d].strides[operand]); };
  LoopOrder order;
  for (std::size_t d = 0; d < plan.loops.size(); ++d) {
    if (pitch(d) == 0) continue;
    const auto longer = [&](std::size_t other) { return pitch(other) > pitch(d); };
    order.insert(std::find_if(order.begin(), order.end(), longer), d);
  }
  return order;
}

bool extends_run(std::int64_t stride, std::int64_t run_bytes) {
  return std::abs(stride) < run_bytes + kCacheLine;
}

/// A loop that would lengthen a run, and the length of that run now.
struct Growth {
  std::size_t loop;
  std::int64_t run_bytes;
};

std::optional<Growth> growth_of(const LoopPlan& plan, const LoopPlan& tile, int operand,
                                const LoopOrder& order) {
  std::int64_t run = plan.element_bytes[operand];
  for (const std::size_t d : order) {
    const Loop& loop = tile.loops[d];
    if (!extends_run(loop.strides[operand], run)) break;
    run += (loop.size - 1) * std::abs(loop.strides[operand]);
    if (loop.size < plan.loops[d].size) return Growth{d, run};
  }
  return std::nullopt;
}

/// The most cache that one element takes in any operand, with the gap after it.
std::int64_t element_weight(const LoopPlan& plan, std::span<const LoopOrder> orders) {
  std::int64_t weight = 1;
  for (int k = 0; k < plan.operands; ++k) {
    const std::int64_t pitch = orders[k].empty() ? 0 : plan.loops[orders[k][0]].strides[k];
    weight = std::max({weight, plan.element_bytes[k], std::min(std::abs(pitch), kCacheLine)});
  }
  return weight;
}

bool writes_whole_lines(const LoopPlan& plan) {
  const auto fits = [](const Loop& loop) {
    return loop.strides[0] < kShortStride || loop.strides[0] % kCacheLine == 0;
  };
  return reinterpret_cast<std::intptr_t>(plan.data[0]) % kCacheLine == 0 &&
         std::all_of(plan.loops.begin(), plan.loops.end(), fits);
}

/// How many steps of a loop it takes for the short strides in it to make whole cache lines.
std::int64_t granule_of(const Loop& loop) {
  std::int64_t common = kCacheLine;
  for (const std::int64_t stride : loop.strides) {
    if (std::abs(stride) < kShortStride) common = std::gcd(common, stride);
  }
  return kCacheLine / common;
}

/// Doubles an extent, or takes the whole loop if that is not much more. It stays within `most`.
std::int64_t grown_extent(const Loop& loop, std::int64_t extent, std::int64_t most) {
  if (loop.size <= std::min(3 * extent, most)) return loop.size;
  if (2 * extent <= most) return 2 * extent;
  const std::int64_t granule = granule_of(loop);
  return most > granule ? most - most % granule : most;
}

/// Shares each loop evenly among its tiles, so that the last is not a sliver.
void even_out(const LoopPlan& plan, LoopPlan& tile) {
  for (std::size_t d = 0; d < plan.loops.size(); ++d) {
    std::int64_t& extent = tile.loops[d].size;
    const std::int64_t even = ceil_div(plan.loops[d].size, ceil_div(plan.loops[d].size, extent));
    const std::int64_t granule = granule_of(plan.loops[d]);
    extent = std::min(extent, ceil_div(even, granule) * granule);
  }
}

}  // namespace

Footprint footprint_of(const LoopPlan& tile, int operand) {
  Footprint footprint{0, tile.element_bytes[operand], {}};
  for (const std::size_t d : order_of(tile, operand)) {
    const Loop& loop = tile.loops[d];
    const std::int64_t reach = (loop.size - 1) * loop.strides[operand];
    if (extends_run(loop.strides[operand], footprint.run_bytes)) {
      footprint.run_bytes += std::abs(reach);
      footprint.begin += std::min<std::int64_t>(reach, 0);
    } else {
      footprint.outer.push_back(d);
    }
  }
  return footprint;
}

LoopPlan first_tile(const LoopPlan& plan, TileBytes limits) {
  std::array<LoopOrder, kMaxOperands> orders;
  for (int k = 0; k < plan.operands; ++k) orders[k] = order_of(plan, k);
  LoopPlan tile = plan;
  for (Loop& loop : tile.loops) loop.size = 1;

  // Each round lengthens the shortest run. Output runs that end inside a line count as half.
  const bool ragged = !writes_whole_lines(plan);
  for (std::int64_t bytes = element_weight(plan, orders);;) {
    std::optional<Growth> next;
    for (int k = 0; k < plan.operands; ++k) {
      std::optional<Growth> growth = growth_of(plan, tile, k, orders[k]);
      if (growth && k == 0 && ragged) growth->run_bytes /= 2;
      if (growth && (!next || growth->run_bytes < next->run_bytes)) next = growth;
    }
    for (std::size_t d = 0; !next && d < plan.loops.size(); ++d) {
      if (tile.loops[d].size < plan.loops[d].size) next = Growth{d, kLongRun};
    }
    if (!next || (next->run_bytes >= kLongRun && bytes >= limits.enough)) break;

    std::int64_t& extent = tile.loops[next->loop].size;
    const std::int64_t slice_bytes = bytes / extent;
    const std::int64_t max_bytes = next->run_bytes < kShortRun ? limits.most : limits.usual;
    const std::int64_t grown =
        grown_extent(plan.loops[next->loop], extent, max_bytes / slice_bytes);
    if (grown <= extent) break;
    bytes = slice_bytes * grown;
    extent = grown;
  }
  even_out(plan, tile);
  return tile;
}

LoopOrder tile_order(const LoopPlan& tile) {
  int leader = 1;
  for (int k = 2; k < tile.operands; ++k) {
    if (footprint_of(tile, k).run_bytes < footprint_of(tile, leader).run_bytes) leader = k;
  }
  LoopOrder order = order_of(tile, leader);
  for (std::size_t d = 0; d < tile.loops.size(); ++d) {
    if (tile.loops[d].strides[leader] == 0) order.push_back(d);
  }
  return order;
}

}  // namespace stridemesh::detail::cpu
