#pragma once

// Decides which freed blocks are worth keeping. It owns no memory and takes no lock.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <utility>

namespace stridemesh::detail {

/// Kept and live blocks together stay within three times the most that was lately live. That is
/// enough for a loop over one block at a time, of any sizes, to stop allocating, since a block
/// serves requests down to two thirds of its size, and 1 + 2/3 + 4/9 + ... = 3.
///
/// Time passes in epochs, each of which hands out many times the memory that is held. A block that
/// lies unused for a whole epoch is released, so to fault it in again costs little beside that
/// work.
class BlockPool {
 public:
  struct Block {
    void* data;
    std::size_t size;
  };

  static constexpr std::size_t kMostKept = std::size_t{2} << 30;

  explicit BlockPool(std::function<void(Block)> release) : release_(std::move(release)) {}

  /// A kept block of at least `size`. Without one it makes room for a fresh block, which the caller
  /// then reports with add().
  std::optional<Block> take(std::size_t size) {
    auto best = kept_.end();
    for (auto at = kept_.begin(); at != kept_.end(); ++at) {
      if (!serves(at->block.size, size)) continue;
      if (best == kept_.end() || at->block.size < best->block.size) best = at;
      if (at->block.size == size) break;
    }
    if (best == kept_.end()) {
      make_room(size);
      return std::nullopt;
    }
    const Block block = best->block;
    kept_.erase(best);
    kept_bytes_ -= block.size;
    add(block.size);
    return block;
  }

  void add(std::size_t size) {
    live_bytes_ += size;
    peak_ = std::max(peak_, live_bytes_);
    handed_out_ += size;
    if (handed_out_ / kEpochLength < live_bytes_ + kept_bytes_) return;
    while (!kept_.empty() && kept_.back().epoch < epoch_) release_oldest();
    ++epoch_;
    handed_out_ = 0;
    last_peak_ = std::exchange(peak_, live_bytes_);
  }

  void give_back(Block block) {
    live_bytes_ -= block.size;
    if (block.size > kMostKept) return release_(block);
    kept_.push_front({block, epoch_});
    kept_bytes_ += block.size;
    trim_to(kMostKept);
  }

  void trim_to(std::size_t bytes) {
    while (kept_bytes_ > bytes) release_oldest();
  }

 private:
  static constexpr std::size_t kEpochLength = 16;

  struct Kept {
    Block block;
    std::uint64_t epoch;
  };

  static bool serves(std::size_t block, std::size_t size) {
    return size <= block && block <= size + size / 2;
  }

  /// First go the blocks for which the fresh one can stand in. In a loop, the oldest is needed
  /// next.
  void make_room(std::size_t size) {
    const std::size_t live = live_bytes_ + size;
    const std::size_t most = 3 * std::max({peak_, last_peak_, live}) - live;
    for (auto at = kept_.begin(); at != kept_.end() && kept_bytes_ > most;) {
      at = serves(size, at->block.size) ? release(at) : std::next(at);
    }
    trim_to(most);
  }

  std::list<Kept>::iterator release(std::list<Kept>::iterator at) {
    release_(at->block);
    kept_bytes_ -= at->block.size;
    return kept_.erase(at);
  }
  void release_oldest() { release(std::prev(kept_.end())); }

  std::function<void(Block)> release_;
  std::list<Kept> kept_;  // Most recently used first.
  std::size_t kept_bytes_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_ = 0;  // Of the live bytes in this epoch.
  std::size_t last_peak_ = 0;
  std::size_t handed_out_ = 0;  // In this epoch.
  std::uint64_t epoch_ = 0;
};

}  // namespace stridemesh::detail
