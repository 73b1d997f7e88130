#pragma once

// Kernels for any strides, which move one element at a time. Their Transfer has a type Value,
// `Value read(address)` and `void write(address, value)`.

#include <stridemesh/kernels/cuda/indexing.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

template <class Transfer>
struct ElementKernel {
  static constexpr int kSharedBytes = 0;

  ElementKernel(const LoopPlan& plan, const Transfer& element_transfer)
      : transfer(element_transfer),
        out(plan.data[0]),
        in(plan.data[1]),
        elements(plan, 0),
        blocks(ceil_div(elements.count(), kItemsPerBlock)) {}

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    typename Transfer::Value values[kItemsPerThread] = {};
    std::int64_t targets[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (thread.item(k) >= elements.count()) continue;
      const auto offsets = elements.at(thread.item(k));
      targets[k] = offsets.of[0];
      values[k] = transfer.read(in + offsets.of[1]);
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (thread.item(k) < elements.count()) transfer.write(out + targets[k], values[k]);
    }
  }

  Transfer transfer;
  std::byte* out;
  const std::byte* in;
  LoopNest<2> elements;
  std::int64_t blocks;
};

/// If loop 0 scatters an operand over cache lines, the loop that does so least. Otherwise 0.
inline std::size_t loop_across(const LoopPlan& plan, int operand) {
  constexpr std::int64_t kShortestSide = 8;
  constexpr std::int64_t kSectorBytes = 32;
  const auto step = [&](std::size_t loop) { return std::abs(plan.loops[loop].strides[operand]); };
  std::size_t best = 0;
  if (plan.loops[0].size < kShortestSide || step(0) < kSectorBytes) return best;
  for (std::size_t i = 1; i < plan.loops.size(); ++i) {
    if (plan.loops[i].size >= kShortestSide && step(i) > 0 && step(i) < step(best)) best = i;
  }
  return best;
}

inline void move_to_place_1(LoopPlan& plan, std::size_t loop) {
  const auto moved = plan.loops.begin() + static_cast<std::ptrdiff_t>(loop);
  std::rotate(plan.loops.begin() + 1, moved, moved + 1);
}

/// Whether the input is worth a tile. If so, the loop across it has moved to place 1.
inline bool arrange_for_tiles(LoopPlan& plan) {
  const std::size_t across = loop_across(plan, 1);
  if (across > 0) move_to_place_1(plan, across);
  return across > 0;
}

/// Warps read along loop 1 (y) and write along loop 0 (x), through a tile of shared memory.
template <class Transfer>
struct ElementTileKernel {
  using Value = typename Transfer::Value;
  static constexpr int kSide = 32;
  /// An odd number of banks, or of wider values, so that columns do not conflict.
  static constexpr int kRowBytes = kSide * sizeof(Value) + std::max<int>(sizeof(Value), 4);
  static constexpr int kSharedBytes = kSide * kRowBytes;
  static_assert(kSide * kSide == kItemsPerBlock);

  ElementTileKernel(const LoopPlan& plan, const Transfer& element_transfer)
      : transfer(element_transfer),
        out(plan.data[0]),
        in(plan.data[1]),
        x(plan.loops[0]),
        y(plan.loops[1]),
        batch(plan, 2),
        blocks(ceil_div(x.size, kSide) * ceil_div(y.size, kSide) * batch.count()) {}

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const Corner corner = corner_of(thread.block);
    const std::uint32_t j = thread.index % kSide;
    Value values[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const std::uint32_t i = thread.local_item(k) / kSide;
      if (corner.x + i < x.size && corner.y + j < y.size) {
        values[k] = transfer.read(in + corner.offsets.of[1] + (corner.x + i) * x.in_stride +
                                  (corner.y + j) * y.in_stride);
      }
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      store(in_tile(thread, thread.local_item(k) / kSide, j), values[k]);
    }
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    const Corner corner = corner_of(thread.block);
    const std::uint32_t i = thread.index % kSide;
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const std::uint32_t j = thread.local_item(k) / kSide;
      if (corner.x + i < x.size && corner.y + j < y.size) {
        transfer.write(out + corner.offsets.of[0] + (corner.x + i) * x.out_stride +
                           (corner.y + j) * y.out_stride,
                       load<Value>(in_tile(thread, i, j)));
      }
    }
  }

  struct Axis {
    explicit Axis(const Loop& loop)
        : size(static_cast<std::uint32_t>(loop.size)),
          tiles(ceil_div(loop.size, kSide)),
          out_stride(loop.strides[0]),
          in_stride(loop.strides[1]) {}

    std::uint32_t size;
    Divisor tiles;
    std::int64_t out_stride;
    std::int64_t in_stride;
  };

  Transfer transfer;
  std::byte* out;
  const std::byte* in;
  Axis x;
  Axis y;
  LoopNest<2> batch;
  std::int64_t blocks;

 private:
  struct Corner {
    std::uint32_t x;
    std::uint32_t y;
    LoopNest<2>::Offsets offsets;
  };

  STRIDEMESH_THREAD_CODE Corner corner_of(std::uint32_t block) const {
    const std::uint32_t first_x = x.tiles.take(block) * kSide;
    const std::uint32_t first_y = y.tiles.take(block) * kSide;
    return {first_x, first_y, batch.at(block)};
  }

  STRIDEMESH_THREAD_CODE static std::byte* in_tile(const Thread& thread, std::uint32_t i,
                                                   std::uint32_t j) {
    return thread.shared + (i * kRowBytes + j * static_cast<std::uint32_t>(sizeof(Value)));
  }
};

template <class Transfer, class Launcher>
void launch_elements(LoopPlan plan, const Transfer& transfer, Launcher& launch) {
  if (arrange_for_tiles(plan)) {
    launch(ElementTileKernel<Transfer>(plan, transfer));
  } else {
    launch(ElementKernel<Transfer>(plan, transfer));
  }
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
