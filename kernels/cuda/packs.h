#pragma once

#include <stridemesh/kernels/cuda/indexing.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

/// Loads stay in this form until all have started, since unpacking one waits for it.
template <class T, int kLanes>
using Packed = Unit<sizeof(T) * kLanes>;

/// The lanes of a pack that starts at `first` in a row. Past the row's end, that is 0 or less.
template <int kLanes>
STRIDEMESH_THREAD_CODE int lanes_from(std::uint32_t first, std::uint32_t row_size) {
  return lesser(static_cast<int>(row_size) - static_cast<int>(first), kLanes);
}

template <class T, int kLanes>
STRIDEMESH_THREAD_CODE bool is_one_access(const std::byte* address, std::int64_t step, int lanes) {
  return lanes == kLanes && step == sizeof(T) && misalignment(address, sizeof(T) * kLanes) == 0;
}

template <class T, int kLanes>
STRIDEMESH_THREAD_CODE Packed<T, kLanes> load_lanes(const std::byte* address, std::int64_t step,
                                                    int lanes) {
  if (is_one_access<T, kLanes>(address, step, lanes)) return load<Packed<T, kLanes>>(address);
  Pack<T, kLanes> pack{};
  STRIDEMESH_UNROLLED
  for (int i = 0; i < kLanes; ++i) {
    if (i < lanes) pack.lane[i] = load<T>(address + i * step);
  }
  return same_bits<Packed<T, kLanes>>(pack);
}

template <class T, int kLanes>
STRIDEMESH_THREAD_CODE void store_lanes(std::byte* address, std::int64_t step, int lanes,
                                        const Pack<T, kLanes>& pack) {
  if (is_one_access<T, kLanes>(address, step, lanes)) return store(address, pack);
  STRIDEMESH_UNROLLED
  for (int i = 0; i < kLanes; ++i) {
    if (i < lanes) store(address + i * step, pack.lane[i]);
  }
}

/// Maps kInputs operands to one, for any strides. Each item is a word's worth of elements along
/// loop 0, which every operand moves in one access where it is contiguous and aligned.
template <class Out, class In, int kInputs, class Function>
struct PackKernel {
  static constexpr int kSharedBytes = 0;
  static constexpr int kLanes = kWordBytes / std::max(sizeof(Out), sizeof(In));
  /// Two loads in flight for each thread, at a register count that lets an SM fill up.
  static constexpr int kPacks = 2 / kInputs;

  PackKernel(const LoopPlan& plan, const Function& pack_function)
      : function(pack_function), rows(plan, 1), row_size(plan.loops[0].size) {
    std::copy_n(plan.data.begin(), kInputs + 1, data);
    std::copy_n(plan.loops[0].strides.begin(), kInputs + 1, steps);
    const std::int64_t packs = ceil_div(row_size, kLanes);
    packs_per_row = Divisor(packs);
    blocks = ceil_div(packs * rows.count(), std::int64_t{kThreads} * kPacks);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    struct Item {
      Packed<In, kLanes> inputs[kInputs];
      std::byte* target;
      int lanes;
    } items[kPacks] = {};

    STRIDEMESH_UNROLLED
    for (int k = 0; k < kPacks; ++k) {
      std::uint32_t row = thread.block * kThreads * kPacks + thread.local_item(k);
      const std::int64_t first = std::int64_t{packs_per_row.take(row)} * kLanes;
      if (row >= rows.count()) continue;
      const auto offsets = rows.at(row);
      items[k].target = data[0] + offsets.of[0] + first * steps[0];
      items[k].lanes = static_cast<int>(lesser<std::int64_t>(row_size - first, kLanes));
      STRIDEMESH_UNROLLED
      for (int i = 1; i <= kInputs; ++i) {
        items[k].inputs[i - 1] = load_lanes<In, kLanes>(data[i] + offsets.of[i] + first * steps[i],
                                                        steps[i], items[k].lanes);
      }
    }
    STRIDEMESH_UNROLLED
    for (const Item& item : items) {
      if (item.lanes == 0) continue;
      Pack<In, kLanes> inputs[kInputs];
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kInputs; ++i) inputs[i] = same_bits<Pack<In, kLanes>>(item.inputs[i]);
      store_lanes(item.target, steps[0], item.lanes, function(inputs));
    }
  }

  Function function;
  std::byte* data[kInputs + 1] = {};
  std::int64_t steps[kInputs + 1] = {};
  LoopNest<kInputs + 1> rows;
  std::int64_t row_size;
  Divisor packs_per_row;
  std::int64_t blocks = 0;
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
