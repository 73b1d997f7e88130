#pragma once

// The elementwise kernels: one for any strides, and one that turns transposed inputs in tiles.

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/cuda/compute/element_map.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

/// Each thread takes packs along loop 0.
template <class T>
struct MapRowsKernel {
  using Map = ElementMap<T>;
  static constexpr int kSharedBytes = 0;

  MapRowsKernel(const LoopPlan& plan, const Map& element_map)
      : map(element_map),
        rows(plan, 1),
        row_size(static_cast<std::uint32_t>(plan.loops[0].size)),
        packs_per_row(ceil_div(row_size, Map::kLanes)),
        blocks(ceil_div(ceil_div(row_size, Map::kLanes) * rows.count(), kThreads * Map::kPacks)) {
    std::copy_n(plan.data.begin(), kMaxOperands, data);
    std::copy_n(plan.loops[0].strides.begin(), kMaxOperands, map.steps);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    map.run([&](int k) {
      std::uint32_t row = thread.block * kThreads * Map::kPacks + thread.local_item(k);
      const std::uint32_t first = packs_per_row.take(row) * Map::kLanes;
      PackPlace place{};
      if (row >= rows.count()) return place;
      const auto offsets = rows.at(row);
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kMaxOperands; ++i) {
        place.of[i] = data[i] + offsets.of[i] + first * map.steps[i];
      }
      place.lanes = lanes_from<Map::kLanes>(first, row_size);
      return place;
    });
  }

  Map map;
  std::byte* data[kMaxOperands] = {};
  LoopNest<kMaxOperands> rows;
  std::uint32_t row_size;
  Divisor packs_per_row;
  std::int64_t blocks;
};

/// The operands that pass through shared memory. A third transposed input is read where it lies.
inline constexpr int kMostTurned = 2;
using TurnedOperands = boost::container::static_vector<int, kMostTurned>;

/// Finds inputs that loop 0 scatters over cache lines and one other loop does not, and moves that
/// loop to place 1.
template <class Map>
TurnedOperands arrange_turns(LoopPlan& plan, const Map& map) {
  TurnedOperands turned;
  for (int i = 1; i < plan.operands && turned.size() < kMostTurned; ++i) {
    if (!map.holds_elements(i)) continue;
    const std::size_t across = loop_across(plan, i);
    if (across == 0 || (across != 1 && !turned.empty())) continue;
    move_to_place_1(plan, across);
    turned.push_back(i);
  }
  return turned;
}

/// A block reads the turned inputs of a square tile in packs along loop 1 (y), into shared memory.
/// Then it works as MapRowsKernel does, in packs along loop 0 (x).
template <class T>
struct MapTilesKernel {
  using Map = ElementMap<T>;
  static constexpr int kLanes = Map::kLanes;
  static constexpr int kSide = sizeof(T) <= 4 ? 64 : 32;
  static constexpr int kPacksPerSide = kSide / kLanes;
  static constexpr int kPacksPerThread = kSide * kPacksPerSide / kThreads;
  static constexpr int kTileBytes = kSide * kSide * sizeof(T);
  static constexpr int kSharedBytes = kMostTurned * kTileBytes;
  static_assert(kPacksPerThread > 0 && kPacksPerThread % Map::kPacks == 0);

  MapTilesKernel(const LoopPlan& plan, const Map& element_map, const TurnedOperands& operands)
      : map(element_map),
        x(plan.loops[0]),
        y(plan.loops[1]),
        batch(plan, 2),
        blocks(ceil_div(x.size, kSide) * ceil_div(y.size, kSide) * batch.count()) {
    std::copy_n(plan.data.begin(), kMaxOperands, data);
    std::copy_n(x.strides, kMaxOperands, map.steps);
    std::copy(operands.begin(), operands.end(), turned);
    for (const int operand : operands) map.steps[operand] = sizeof(T);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const Corner corner = corner_of(thread.block);
    STRIDEMESH_ROLLED
    for (int tile = 0; tile < kMostTurned && turned[tile] != 0; ++tile) {
      const int operand = turned[tile];
      const std::byte* start = corner.of[1];
      STRIDEMESH_UNROLLED
      for (int i = 2; i < kMaxOperands; ++i) start = i == operand ? corner.of[i] : start;

      const std::uint32_t j = thread.index % kPacksPerSide * kLanes;
      const int lanes = lanes_from<kLanes>(j, corner.height);
      Packed<T, kLanes> packs[kPacksPerThread] = {};
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kPacksPerThread; ++k) {
        const std::uint32_t i = thread.local_item(k) / kPacksPerSide;
        if (i >= corner.width || lanes <= 0) continue;
        packs[k] = load_lanes<T, kLanes>(start + i * x.strides[operand] + j * y.strides[operand],
                                         y.strides[operand], lanes);
      }
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kPacksPerThread; ++k) {
        const std::uint32_t i = thread.local_item(k) / kPacksPerSide;
        const auto pack = same_bits<Pack<T, kLanes>>(packs[k]);
        STRIDEMESH_UNROLLED
        for (int lane = 0; lane < kLanes; ++lane) {
          store(in_tile(thread, tile, i, j + lane), pack.lane[lane]);
        }
      }
    }
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    const Corner corner = corner_of(thread.block);
    const std::uint32_t i = thread.index % kPacksPerSide * kLanes;
    STRIDEMESH_ROLLED
    for (int first = 0; first < kPacksPerThread; first += Map::kPacks) {
      map.run([&](int k) {
        const std::uint32_t j = thread.local_item(first + k) / kPacksPerSide;
        PackPlace place{};
        if (j >= corner.height) return place;
        STRIDEMESH_UNROLLED
        for (int n = 0; n < kMaxOperands; ++n) {
          const bool is_turned = n > 0 && (n == turned[0] || n == turned[1]);
          place.of[n] = is_turned ? in_tile(thread, n == turned[0] ? 0 : 1, i, j)
                                  : corner.of[n] + i * x.strides[n] + j * y.strides[n];
        }
        place.lanes = lanes_from<kLanes>(i, corner.width);
        return place;
      });
    }
  }

  struct Axis {
    explicit Axis(const Loop& loop)
        : size(static_cast<std::uint32_t>(loop.size)), tiles(ceil_div(loop.size, kSide)) {
      std::copy_n(loop.strides.begin(), kMaxOperands, strides);
    }

    std::uint32_t size;
    Divisor tiles;
    std::int64_t strides[kMaxOperands] = {};
  };

  Map map;
  std::byte* data[kMaxOperands] = {};
  int turned[kMostTurned] = {};  ///< 0 for none.
  Axis x;
  Axis y;
  LoopNest<kMaxOperands> batch;
  std::int64_t blocks;

 private:
  struct Corner {
    std::byte* of[kMaxOperands];
    std::uint32_t width;  ///< From here to the end of x.
    std::uint32_t height;
  };

  STRIDEMESH_THREAD_CODE Corner corner_of(std::uint32_t block) const {
    const std::uint32_t first_x = x.tiles.take(block) * kSide;
    const std::uint32_t first_y = y.tiles.take(block) * kSide;
    const auto offsets = batch.at(block);
    Corner corner{{}, x.size - first_x, y.size - first_y};
    STRIDEMESH_UNROLLED
    for (int n = 0; n < kMaxOperands; ++n) {
      corner.of[n] = data[n] + offsets.of[n] + first_x * x.strides[n] + first_y * y.strides[n];
    }
    return corner;
  }

  /// Rows run along x. Their packs trade places by y, which spreads a column over the banks.
  STRIDEMESH_THREAD_CODE static std::byte* in_tile(const Thread& thread, int tile, std::uint32_t i,
                                                   std::uint32_t j) {
    const std::uint32_t element = j * kSide + (i ^ (j / kLanes * kLanes));
    return thread.shared + (tile * kTileBytes + element * static_cast<std::uint32_t>(sizeof(T)));
  }
};

template <class T, class Launcher>
void launch_map(const LoopPlan& whole, const ElementMap<T>& map, Launcher& launch) {
  for_each_piece(whole, launch.max_elements, [&](LoopPlan plan) {
    // Complex ops are slow to compile, and their wide elements waste little of a sector.
    if constexpr (!kIsComplex<T>) {
      const TurnedOperands turned = arrange_turns(plan, map);
      if (!turned.empty()) return launch(MapTilesKernel<T>(plan, map, turned));
    }
    launch(MapRowsKernel<T>(plan, map));
  });
}

template <class Launcher>
void launch_elementwise(ElementOp op, std::span<const DenseTensor> tensors,
                        std::span<const Scalar> attributes, Launcher& launch) {
  // The output stands in for numbers, since it keeps no loops from merging.
  boost::container::static_vector<DenseTensor, kMaxOperands> walked;
  for (const DenseTensor& x : tensors) walked.push_back(x.has_storage() ? x : tensors[0]);
  const LoopPlan plan = plan_loops({walked.data(), walked.size()});
  visit_kinds<kAllKinds>(tensors.back().dtype(), [&]<class T>(T /*tag*/) {
    launch_map(plan, ElementMap<T>(op, tensors, attributes), launch);
  });
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
