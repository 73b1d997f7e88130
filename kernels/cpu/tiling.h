#pragma once

// Everything that depends on the size of the work: tiles, prefetching, streaming and threads.
// A kernel supplies only what happens to one tile, which fits in cache.

#include <stridemesh/kernels/cpu/lookahead.h>

namespace stridemesh::detail::cpu {

inline constexpr std::int64_t kMaxTileBytes = 64 << 10;
/// Hardware prefetchers follow runs of this length.
inline constexpr std::int64_t kShortestFollowed = 4096;

/// Sizes in bytes at which the method changes.
struct Thresholds {
  std::int64_t tile = kMaxTileBytes;     ///< Of one operand in a usual tile.
  std::int64_t cached_tile = 512 << 10;  ///< The same for a kernel that runs plainly.
  std::int64_t prefetch = 256 << 10;     ///< Smaller work is likely to be in cache.
  std::int64_t stream = 8 << 20;         ///< Larger outputs bypass the cache.
  std::int64_t per_thread = 2 << 20;     ///< The least work that pays for waking a thread.
};

/// Tests lower them, to reach every path with small tensors. Not thread-safe.
Thresholds& thresholds();

/// How many OpenMP threads to use for this much work.
int threads_for(std::int64_t bytes);

class TileKernel {
 public:
  virtual ~TileKernel() = default;
  /// Computes a tile, whose loops are merged, and reports progress to `ahead`.
  virtual void run(const LoopPlan& tile, Lookahead& ahead) const = 0;
  /// Whether small tiles, prefetches and streaming would cost it more than they save. It must then
  /// do without buffers.
  virtual bool runs_plainly(const LoopPlan& /*plan*/, bool /*fits_cache*/) const { return false; }
  /// Whether stream() can write this tile past the cache, in whole lines and with no buffer.
  virtual bool can_stream(const LoopPlan& /*tile*/) const { return false; }
  /// As run(), but past the cache where that can be.
  virtual void stream(const LoopPlan& tile, Lookahead& ahead) const { run(tile, ahead); }
};

void run_tiled(const LoopPlan& plan, const TileKernel& kernel);

/// This thread's buffer for one operand of a tile.
std::byte* operand_buffer(int operand);

/// `tile` with one operand moved to a dense block at `buffer`, in the order of the loops.
void move_to_buffer(LoopPlan& tile, int operand, std::byte* buffer);

/// The loops of a copy from an operand of `source` to an operand of `target`, of one shape.
LoopPlan copy_between(const LoopPlan& target, int to, const LoopPlan& source, int from);

}  // namespace stridemesh::detail::cpu
