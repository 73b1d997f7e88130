#pragma once

// Gets, puts and adds of rows. A thread takes one unit of one row: the widest power of two, up to
// a word, that the addresses allow.
//
// Puts and adds first sort the keys, stably. Then only the last of equal keys writes, or only the
// first adds up all their rows, so there are no atomics and the result is the same on every run.
//
// The launcher here also has `scratch(bytes)`, and `sort(keys, positions, bits)`, which returns
// both sorted by the low bits of the keys.

#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/index_keys.h>
#include <stridemesh/kernels/index_plan.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

/// IndexLoops for a thread.
class IndexNest {
 public:
  explicit IndexNest(const IndexLoops& loops, const IndexLoop& innermost = {}) {
    add(innermost);
    for (const IndexLoop& loop : loops) add(loop);
  }

  STRIDEMESH_THREAD_CODE void advance(IndexOffsets& offsets, std::int64_t index) const {
    STRIDEMESH_ROLLED
    for (int d = 0; d < depth_; ++d) {
      const std::int64_t steps = d + 1 < depth_ ? sizes_[d].take(index) : index;
      offsets.table += steps * strides_[d].table;
      offsets.rows += steps * strides_[d].rows;
    }
  }

 private:
  void add(const IndexLoop& loop) {
    if (loop.size == 1) return;
    sizes_[depth_] = WideDivisor(loop.size);
    strides_[depth_++] = loop.stride;
  }

  WideDivisor sizes_[kMaxDims + 1];
  IndexOffsets strides_[kMaxDims + 1];
  int depth_ = 0;
};

inline int widest_unit(const IndexPlan& plan) {
  std::uint64_t bits = reinterpret_cast<std::uintptr_t>(plan.table) |
                       reinterpret_cast<std::uintptr_t>(plan.rows) | plan.run_bytes | kWordBytes;
  for (const IndexLoops* loops : {&plan.inner, &plan.by_key, &plan.by_item, &plan.outer}) {
    for (const IndexLoop& loop : *loops) bits |= loop.stride.table | loop.stride.rows;
  }
  return 1 << std::countr_zero(bits);
}

struct SortedKeys {
  DenseTensor keys;
  DenseTensor positions;
};

/// A plan in units. Its slots are the keys in the order in which threads take them.
struct RowWalk {
  RowWalk(const IndexPlan& plan, int unit, const SortedKeys& order)
      : table(plan.table),
        rows(plan.rows),
        keys(order.keys),
        positions(order.positions),
        inner(plan.inner, {plan.run_bytes / unit, {unit, unit}}),
        by_key(plan.by_key),
        by_item(plan.by_item),
        outer(plan.outer),
        inner_units(plan.inner.count() * plan.run_bytes / unit),
        slots(plan.count),
        units(plan.bytes() / unit) {}

  struct Place {
    std::int64_t outer;
    std::int64_t slot;
    std::int64_t inner;
    IndexOffsets in_row;
  };

  STRIDEMESH_THREAD_CODE Place locate(std::int64_t unit, const WideDivisor& count) const {
    Place place{};
    place.inner = inner_units.take(unit);
    place.slot = count.take(unit);
    place.outer = unit;
    inner.advance(place.in_row, place.inner);
    outer.advance(place.in_row, place.outer);
    return place;
  }

  STRIDEMESH_THREAD_CODE std::byte* in_table(IndexOffsets in_row, std::int64_t key) const {
    by_key.advance(in_row, key);
    return table + in_row.table;
  }

  STRIDEMESH_THREAD_CODE std::byte* in_rows(IndexOffsets in_row, std::int64_t slot) const {
    by_item.advance(in_row, positions.data == nullptr ? slot : positions[slot]);
    return rows + in_row.rows;
  }

  STRIDEMESH_THREAD_CODE bool has(std::int64_t slot, std::int64_t key) const {
    return slot >= 0 && slot < keys.size && keys[slot] == key;
  }

  std::byte* table;
  std::byte* rows;
  List keys;
  List positions;  ///< Null if the keys are not sorted.
  IndexNest inner;
  IndexNest by_key;
  IndexNest by_item;
  IndexNest outer;
  WideDivisor inner_units;
  WideDivisor slots;
  std::int64_t units;
};

/// A put if the keys are sorted, and else a get.
template <int kBytes>
struct MoveRowsKernel {
  static constexpr int kSharedBytes = 0;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    Unit<kBytes> values[kItemsPerThread] = {};
    std::byte* targets[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const std::int64_t unit = std::int64_t{thread.block} * kItemsPerBlock + thread.local_item(k);
      if (unit >= walk.units) continue;
      const RowWalk::Place place = walk.locate(unit, walk.slots);
      const std::int64_t key = walk.keys[place.slot];
      std::byte* row = walk.in_rows(place.in_row, place.slot);
      std::byte* entry = key < 0 ? nullptr : walk.in_table(place.in_row, key);
      const bool puts = walk.positions.data != nullptr;
      if (puts && walk.has(place.slot + 1, key)) continue;
      targets[k] = puts ? entry : row;
      if (entry != nullptr) values[k] = load<Unit<kBytes>>(puts ? row : entry);
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (targets[k] != nullptr) store(targets[k], values[k]);
    }
  }

  RowWalk walk;
  std::int64_t blocks;
};

/// One thread would take long over a key that repeats often. So a first launch sums each chunk of
/// slots that has only one key, and the second takes those sums in place of their rows.
inline constexpr std::int64_t kSlotsPerChunk = 64;

template <class T, int kLanes>
struct AddRows {
  using Sum = std::conditional_t<kIsSmallFloat<T>, float, T>;
  using Sums = Sum[kLanes];

  STRIDEMESH_THREAD_CODE void operator()(std::int64_t unit) const {
    const RowWalk::Place place = walk.locate(unit, sums_chunks ? chunks : walk.slots);
    std::int64_t slot = sums_chunks ? place.slot * kSlotsPerChunk : place.slot;
    const std::int64_t key = walk.keys[slot];
    if (key < 0) return;
    sums_chunks ? sum_chunk(place, slot, key) : sum_key(place, slot, key);
  }

  STRIDEMESH_THREAD_CODE void sum_chunk(const RowWalk::Place& place, std::int64_t slot,
                                        std::int64_t key) const {
    if (!starts_chunk(slot, key)) return;
    Sums sums;
    take<false>(sums, walk.in_rows(place.in_row, slot));
    for (int k = 1; k < kSlotsPerChunk; ++k) take<true>(sums, walk.in_rows(place.in_row, slot + k));
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) store(chunk_sum(place, slot, i), sums[i]);
  }

  STRIDEMESH_THREAD_CODE void sum_key(const RowWalk::Place& place, std::int64_t slot,
                                      std::int64_t key) const {
    if (walk.has(slot - 1, key)) return;
    std::byte* target = walk.in_table(place.in_row, key);
    Sums sums;
    take<false>(sums, target);
    do {
      if (starts_chunk(slot, key)) {
        STRIDEMESH_UNROLLED
        for (int i = 0; i < kLanes; ++i) {
          sums[i] = combine<ReduceOp::sum>(sums[i], load<Sum>(chunk_sum(place, slot, i)));
        }
        slot += kSlotsPerChunk;
      } else {
        take<true>(sums, walk.in_rows(place.in_row, slot++));
      }
    } while (walk.has(slot, key));
    Pack<T, kLanes> result;
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) result.lane[i] = quick_convert<T>(sums[i]);
    store(target, result);
  }

  template <bool kAdds>
  STRIDEMESH_THREAD_CODE static void take(Sums& sums, const std::byte* address) {
    const auto terms = load<Pack<T, kLanes>>(address);
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      const Sum term = quick_convert<Sum>(terms.lane[i]);
      sums[i] = kAdds ? combine<ReduceOp::sum>(sums[i], term) : term;
    }
  }

  STRIDEMESH_THREAD_CODE bool starts_chunk(std::int64_t slot, std::int64_t key) const {
    return slot % kSlotsPerChunk == 0 && walk.has(slot + kSlotsPerChunk - 1, key);
  }

  STRIDEMESH_THREAD_CODE std::byte* chunk_sum(const RowWalk::Place& place, std::int64_t slot,
                                              int lane) const {
    const std::int64_t chunk = place.outer * chunks.value() + slot / kSlotsPerChunk;
    return chunk_sums +
           ((chunk * kLanes + lane) * walk.inner_units.value() + place.inner) * sizeof(Sum);
  }

  RowWalk walk;
  WideDivisor chunks;
  std::byte* chunk_sums;
  bool sums_chunks;
};

struct Enumerate {
  STRIDEMESH_THREAD_CODE void operator()(std::int64_t i) const { list.set(i, i); }

  List list;
};

/// Key -1 has all bits set, and so sorts behind the rest.
template <class Launcher>
SortedKeys sorted_keys(const IndexPlan& plan, const DenseTensor& keys, Launcher& launch) {
  const DenseTensor positions(launch.scratch(keys.nbytes()), DType::int64, {plan.count}, {1});
  launch_for_each(plan.count, Enumerate{List(positions)}, launch);
  return launch.sort(keys, positions, std::bit_width<std::uint64_t>(plan.by_key.count()));
}

/// For the arguments of index_get or of index_put.
template <class Launcher>
void launch_move_rows(Written written, std::span<const DenseTensor> tensors,
                      std::span<const Scalar> attributes, Launcher& launch) {
  const IndexPlan plan = plan_index(written, tensors, attributes);
  const SortedKeys order = written == Written::table ? sorted_keys(plan, tensors[2], launch)
                                                     : SortedKeys{tensors[2], {}};
  const int unit = widest_unit(plan);
  const RowWalk walk(plan, unit, order);
  boost::mp11::mp_with_index<5>(std::countr_zero<unsigned>(unit), [&](auto power) {
    launch(MoveRowsKernel<1 << decltype(power)::value>{walk, ceil_div(walk.units, kItemsPerBlock)});
  });
}

template <class T, int kLanes = 1, class Launcher>
void launch_add_as(const IndexPlan& plan, const SortedKeys& order, Launcher& launch) {
  if constexpr (kLanes == 1 && is_floating_point(kElementDType<T>) && sizeof(T) > 1) {
    if (widest_unit(plan) == kWordBytes) {
      return launch_add_as<T, kWordBytes / sizeof(T)>(plan, order, launch);
    }
  }
  using Step = AddRows<T, kLanes>;
  const RowWalk walk(plan, sizeof(T) * kLanes, order);
  const std::int64_t chunks = plan.count / kSlotsPerChunk;
  const std::int64_t chunk_units = walk.units / plan.count * chunks;
  const Storage sums = launch.scratch(chunk_units * sizeof(typename Step::Sums));
  const WideDivisor divisor(std::max<std::int64_t>(chunks, 1));
  launch_for_each(chunk_units, Step{walk, divisor, sums.data(), true}, launch);
  launch_for_each(walk.units, Step{walk, divisor, sums.data(), false}, launch);
}

/// A complex sum is two real ones, and integers of either sign wrap alike.
template <class Launcher>
void launch_add_rows(std::span<const DenseTensor> tensors, std::span<const Scalar> attributes,
                     Launcher& launch) {
  const IndexPlan plan = plan_index(Written::table, tensors, attributes);
  const SortedKeys order = sorted_keys(plan, tensors[2], launch);
  visit_dtype(tensors[0].dtype(), [&](auto element) {
    using T = decltype(element);
    if constexpr (kIsComplex<T>) {
      launch_add_as<decltype(element.re)>(plan, order, launch);
    } else if constexpr (std::is_integral_v<T>) {
      launch_add_as<std::make_unsigned_t<T>>(plan, order, launch);
    } else {
      launch_add_as<T>(plan, order, launch);
    }
  });
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
