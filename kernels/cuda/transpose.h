#pragma once

// Transposes through a tile of shared memory, with word accesses on both sides.
//
// The output is contiguous along x and the input along y. Each axis may be several loops that
// follow each other in memory on its side, so short dims still fill whole tiles. The tile holds
// output rows. Elements narrower than a bank are first transposed in registers, so that each store
// to the tile fills a bank.

#include <stridemesh/kernels/cuda/indexing.h>
#include <stridemesh/kernels/cuda/words.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

struct TransposeAxes {
  std::byte* out = nullptr;
  const std::byte* in = nullptr;
  LoopNest<2> x;
  LoopNest<2> y;
  LoopNest<2> batch;
  bool aligned = false;  ///< Every row of both sides starts on a word.
};

/// For a plan of class transpose or interleave.
inline TransposeAxes transpose_axes(LoopPlan plan) {
  constexpr std::int64_t kLongEnough = 2048;  // Beyond this, few tiles are partly empty.
  const std::int64_t size = plan.element_bytes[0];
  TransposeAxes axes;
  std::uint64_t address_bits = 0;

  // Moves the loop that continues `axis` on the side `operand` from the plan to the axis.
  const auto extend = [&](LoopNest<2>& axis, int operand) {
    if (axis.count() >= kLongEnough) return false;
    const auto next = std::find_if(plan.loops.begin(), plan.loops.end(), [&](const Loop& loop) {
      return std::abs(loop.strides[operand]) == axis.count() * size;
    });
    if (next == plan.loops.end()) return false;
    if (operand == 1) read_forwards(plan, *next);
    address_bits |= static_cast<std::uint64_t>(next->strides[1 - operand]);
    axis.add(*next);
    plan.loops.erase(next);
    return true;
  };
  extend(axes.x, 0);
  extend(axes.y, 1);
  // A loop may continue both axes, so the shorter one picks first.
  while (axes.x.count() <= axes.y.count() ? extend(axes.x, 0) || extend(axes.y, 1)
                                          : extend(axes.y, 1) || extend(axes.x, 0)) {
  }

  axes.out = plan.data[0];
  axes.in = plan.data[1];
  axes.batch = LoopNest<2>(plan, 0);
  axes.aligned = address_bits % kWordBytes == 0 && alignment_of(plan, 0) == kWordBytes &&
                 alignment_of(plan, 1) == kWordBytes;
  return axes;
}

/// In elements. Both sides are powers of two, of at least 128 bytes.
struct TileSize {
  int x;
  int y;
};

/// For elements of 1, 2, 4, 8 and 16 bytes. `tests/gpu.sh tiles` prints the best line for a GPU.
inline constexpr TileSize kTileSizes[] = {{128, 128}, {128, 64}, {64, 64}, {64, 32}, {32, 32}};

constexpr TileSize tile_size_for(int bytes) {
  return kTileSizes[std::countr_zero(static_cast<unsigned>(bytes))];
}

/// Whether the tiles would be full enough to pay.
inline bool fills_tiles(const TransposeAxes& axes, TileSize tile) {
  const std::int64_t x = axes.x.count();
  const std::int64_t y = axes.y.count();
  return 16 * x * y >= ceil_div(x, tile.x) * tile.x * ceil_div(y, tile.y) * tile.y;
}

template <int kBytes, int kTileX, int kTileY, bool kAligned>
struct TransposeKernel {
  static constexpr int kSharedBytes = kTileX * kTileY * kBytes;
  static constexpr int kWordsPerThread = kSharedBytes / kWordBytes / kThreads;
  static constexpr int kPerWord = kWordBytes / kBytes;
  static constexpr int kPerBank = kBytes < 4 ? 4 / kBytes : 1;
  static constexpr int kWordsX = kTileX / kPerWord;
  static constexpr int kWordsY = kTileY / kPerWord;
  static_assert(kWordsX % 8 == 0 && kWordsY % 8 == 0 && kThreads % kWordsX == 0);
  static_assert(kWordsPerThread > 0 && kWordsPerThread % kPerBank == 0);

  explicit TransposeKernel(const TransposeAxes& transposed)
      : axes(transposed),
        tiles_x(ceil_div(axes.x.count(), kTileX)),
        tiles_y(ceil_div(axes.y.count(), kTileY)),
        blocks(ceil_div(axes.x.count(), kTileX) * ceil_div(axes.y.count(), kTileY) *
               axes.batch.count()) {}

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const Corner corner = corner_of(thread.block);
    Window windows[kWordsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kWordsPerThread; ++k) {
      const Place place = place_of(thread.local_item(k / kPerBank));
      const std::uint32_t x = corner.x + place.x + k % kPerBank;
      const std::uint32_t y = corner.y + place.y;
      if (x >= axes.x.count() || y >= axes.y.count()) continue;
      const std::byte* source =
          axes.in + corner.offsets.of[1] + axes.x.at(x).of[1] + std::int64_t{y} * kBytes;
      if constexpr (kAligned) {
        windows[k].low = load<Word>(source);
      } else {
        windows[k] = fetch(source, 0, lesser<int>(axes.y.count() - y, kPerWord) * kBytes);
      }
    }

    STRIDEMESH_UNROLLED
    for (int k = 0; k < kWordsPerThread; k += kPerBank) {
      using Elements = Pack<Unit<kBytes>, kPerWord>;
      Elements rows[kPerBank];
      STRIDEMESH_UNROLLED
      for (int r = 0; r < kPerBank; ++r) rows[r] = same_bits<Elements>(windows[k + r].word());
      const Place place = place_of(thread.local_item(k / kPerBank));
      std::byte* column = in_tile(thread, place.y, place.x * kBytes);
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kPerWord; ++i) {
        Pack<Unit<kBytes>, kPerBank> bank;
        STRIDEMESH_UNROLLED
        for (int r = 0; r < kPerBank; ++r) bank.lane[r] = rows[r].lane[i];
        store(column + std::ptrdiff_t{i} * kTileX * kBytes, bank);
      }
    }
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    constexpr int kRowBytes = kTileX * kBytes;
    const Corner corner = corner_of(thread.block);
    const int row_bytes = lesser<int>(axes.x.count() - corner.x, kTileX) * kBytes;
    const int position = static_cast<int>(thread.index % kWordsX) * kWordBytes;
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kWordsPerThread; ++k) {
      const std::uint32_t y = thread.local_item(k) / kWordsX;
      if (corner.y + y >= axes.y.count()) break;
      std::byte* row = axes.out + corner.offsets.of[0] + axes.y.at(corner.y + y).of[0] +
                       std::int64_t{corner.x} * kBytes;
      const int lead = kAligned ? 0 : misalignment(row);
      Word word = load<Word>(in_tile(thread, y, position));
      if (lead != 0) {
        // The row now touches one word more. The first thread wraps round, and holds both ends.
        const int before = (position + kRowBytes - kWordBytes) % kRowBytes;
        word = Window{load<Word>(in_tile(thread, y, before)), word, kWordBytes - lead}.word();
        if (position == 0)
          store_part(row - lead + kRowBytes, word, 0, lead + row_bytes - kRowBytes);
      }
      store_part(row - lead + position, word, lead - position, lead + row_bytes - position);
    }
  }

  TransposeAxes axes;
  Divisor tiles_x;
  Divisor tiles_y;
  std::int64_t blocks;

 private:
  struct Corner {
    std::uint32_t x;
    std::uint32_t y;
    LoopNest<2>::Offsets offsets;
  };

  /// Neighbouring blocks write neighbouring bytes, so that L2 joins the sectors that they share.
  STRIDEMESH_THREAD_CODE Corner corner_of(std::uint32_t block) const {
    const std::uint32_t x = tiles_x.take(block) * kTileX;
    const std::uint32_t y = tiles_y.take(block) * kTileY;
    return {x, y, axes.batch.at(block)};
  }

  struct Place {
    std::uint32_t x;
    std::uint32_t y;
  };

  /// A warp reads 8 words, which is a cache line, at each of 4 places along x.
  STRIDEMESH_THREAD_CODE static Place place_of(std::uint32_t item) {
    constexpr int kLines = kWordsY / 8;
    const std::uint32_t warp = item / 32;
    return {(warp / kLines * 4 + item / 8 % 4) * kPerBank,
            (warp % kLines * 8 + item % 8) * kPerWord};
  }

  /// Rows permute their words, which spreads those 8 words of a warp over all the banks.
  STRIDEMESH_THREAD_CODE static std::byte* in_tile(const Thread& thread, std::uint32_t y,
                                                   std::uint32_t position) {
    return thread.shared + (y * kTileX * kBytes + (position ^ (y / kPerWord % 8 * kWordBytes)));
  }
};

template <int kBytes, int kTileX, int kTileY, class Launcher>
void launch_transpose(const TransposeAxes& axes, Launcher& launch) {
  if (axes.aligned) return launch(TransposeKernel<kBytes, kTileX, kTileY, true>(axes));
  launch(TransposeKernel<kBytes, kTileX, kTileY, false>(axes));
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
