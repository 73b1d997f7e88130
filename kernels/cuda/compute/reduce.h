#pragma once

// sum, prod, amax, amin, argmax and argmin. The launcher here also has `scratch(bytes)`.

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/kernels/cuda/compute/numbers.h>
#include <stridemesh/kernels/cuda/compute/reduce_grid.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

template <ReduceOp kOp>
using ReduceTag = std::integral_constant<ReduceOp, kOp>;

/// Totals with a position take more registers.
constexpr int best_lanes_of(DType dtype) { return std::min(pack_lanes_of(dtype), 4); }

/// Reduces to values.
template <class T>
struct ValueFold {
  using Element = T;
  using Total = std::conditional_t<sum_dtype_of(kElementDType<T>) == DType::int64, std::int64_t,
                                   ComputeType<T>>;
  static constexpr int kLanes = pack_lanes_of(kElementDType<T>);
  static constexpr bool kAdds = true;

  STRIDEMESH_THREAD_CODE static Total lift(T element, std::int64_t /*position*/) {
    return convert<Total>(widened(element));
  }

  template <ReduceOp kOp>
  STRIDEMESH_THREAD_CODE static Total merge(ReduceTag<kOp> /*op*/, Total a, Total b) {
    return combine<kOp>(a, b);
  }

  STRIDEMESH_THREAD_CODE void write(std::int64_t output, Total total) const {
    if (op == ReduceOp::sum || op == ReduceOp::prod) {
      store(out + output * sizeof(Total), total);
    } else {
      store(out + output * sizeof(T), rounded<T>(convert<ComputeType<T>>(total)));
    }
  }

  ReduceOp op;
  Total identity;
  std::byte* out;
};

struct BestOutputs {
  std::byte* values;
  std::byte* indices;
  /// If the input holds the best values of an earlier launch's chunks: their indices.
  const std::byte* chunk_indices;
  WideDivisor count;  ///< Of each chunk.
};

/// Reduces to the first best value and its position.
template <class T>
struct BestFold {
  using Element = T;
  struct Total {
    ComputeType<T> value;
    std::int64_t position;
  };
  static constexpr int kLanes = best_lanes_of(kElementDType<T>);
  static constexpr bool kAdds = false;

  STRIDEMESH_THREAD_CODE static Total lift(T element, std::int64_t position) {
    return {widened(element), position};
  }

  template <ReduceOp kOp>
  STRIDEMESH_THREAD_CODE static Total merge(ReduceTag<kOp> /*op*/, Total a, Total b) {
    const bool b_wins =
        b.position < a.position ? !beats<kOp>(a.value, b.value) : beats<kOp>(b.value, a.value);
    return b_wins ? b : a;
  }

  STRIDEMESH_THREAD_CODE void write(std::int64_t output, Total best) const {
    constexpr std::int64_t kIndexBytes = sizeof(std::int64_t);
    if (to.chunk_indices != nullptr) {
      std::int64_t chunk = output;
      const std::int64_t chunk_output = best.position * to.count.value() + to.count.take(chunk);
      best.position = load<std::int64_t>(to.chunk_indices + chunk_output * kIndexBytes);
    }
    store(to.values + output * sizeof(T), rounded<T>(best.value));
    store(to.indices + output * kIndexBytes, best.position);
  }

  ReduceOp op;
  Total identity;
  BestOutputs to;
};

/// Each thread folds its steps into shared memory, and then the ways of each slot are merged.
template <class Fold>
struct ReduceKernel {
  using T = typename Fold::Element;
  using Total = typename Fold::Total;
  static constexpr int kLanes = Fold::kLanes;
  static constexpr int kSharedBytes = kLanes * kThreads * sizeof(Total);

  ReduceKernel(const ReduceGrid& reduce_grid, const Fold& reduce_fold)
      : grid(reduce_grid),
        fold(reduce_fold),
        blocks(ceil_div(grid.slots.count(), kThreads >> grid.way_bits)) {}

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::uint32_t ways = 1U << grid.way_bits;
    const std::uint32_t width = grid.slots_per_block();
    const std::uint32_t way = grid.ways_adjoin ? thread.index & (ways - 1) : thread.index / width;
    const std::int64_t slot =
        std::int64_t{thread.block} * width +
        (grid.ways_adjoin ? thread.index >> grid.way_bits : thread.index & (width - 1));
    if (slot >= grid.slots.count()) return;

    const auto origin = grid.slots.at(slot);
    const std::int64_t begin = origin.of[ReduceGrid::kFirstStep];
    const std::int64_t end = lesser(begin + grid.chunk_steps, grid.steps.count());
    Total totals[kLanes];
    STRIDEMESH_UNROLLED
    for (Total& total : totals) total = fold.identity;
    STRIDEMESH_ROLLED
    for (std::int64_t step = begin + way; step < end; step += kItemsPerThread * ways) {
      fold_steps(totals, origin, step, end);
    }
    if (grid.inner) {
      on_op([&](auto op) {
        STRIDEMESH_UNROLLED
        for (int i = 1; i < kLanes; ++i) totals[0] = Fold::merge(op, totals[0], totals[i]);
      });
    }
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      if (i == 0 || !grid.inner) store(in_shared(thread, i, thread.index), totals[i]);
    }
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    const std::uint32_t ways = 1U << grid.way_bits;
    const std::uint32_t width = grid.slots_per_block();
    const std::uint32_t results = grid.inner ? width : width * kLanes;
    STRIDEMESH_ROLLED
    for (std::uint32_t result = thread.index; result < results; result += kThreads) {
      const std::uint32_t lane = grid.inner ? 0 : result % kLanes;
      const std::uint32_t local_slot = grid.inner ? result : result / kLanes;
      const std::int64_t slot = std::int64_t{thread.block} * width + local_slot;
      if (slot >= grid.slots.count()) return;
      const auto origin = grid.slots.at(slot);
      if (!grid.inner && origin.of[ReduceGrid::kFirstLane] + lane >= grid.row_size) continue;

      const std::uint32_t first = grid.ways_adjoin ? local_slot * ways : local_slot;
      const std::uint32_t apart = grid.ways_adjoin ? 1 : width;
      auto total = load<Total>(in_shared(thread, lane, first));
      on_op([&](auto op) {
        STRIDEMESH_ROLLED
        for (std::uint32_t way = 1; way < ways; ++way) {
          total = Fold::merge(op, total, load<Total>(in_shared(thread, lane, first + way * apart)));
        }
      });
      fold.write(origin.of[ReduceGrid::kOutput] + lane * grid.lane_outputs, total);
    }
  }

  ReduceGrid grid;
  Fold fold;
  std::int64_t blocks;

 private:
  /// Folds up to kItemsPerThread steps of one way, from `first` on.
  STRIDEMESH_THREAD_CODE void fold_steps(Total* totals, const WideNest<4>::Offsets& origin,
                                         std::int64_t first, std::int64_t end) const {
    Packed<T, kLanes> packs[kItemsPerThread] = {};
    int lanes[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const std::int64_t step = first + (k << grid.way_bits);
      if (step >= end) continue;
      const auto offsets = grid.steps.at(step);
      const auto sum_of = [&](int operand) { return origin.of[operand] + offsets.of[operand]; };
      lanes[k] = static_cast<int>(
          lesser<std::int64_t>(grid.row_size - sum_of(ReduceGrid::kFirstLane), kLanes));
      packs[k] = load_lanes<T, kLanes>(grid.data + sum_of(ReduceGrid::kInBytes), grid.lane_bytes,
                                       lanes[k]);
    }
    on_op([&](auto op) {
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kItemsPerThread; ++k) {
        const std::int64_t step = first + (k << grid.way_bits);
        const auto pack = same_bits<Pack<T, kLanes>>(packs[k]);
        STRIDEMESH_UNROLLED
        for (int i = 0; i < kLanes; ++i) {
          const Total next = Fold::lift(pack.lane[i], grid.inner ? step * kLanes + i : step);
          if (i < lanes[k]) totals[i] = Fold::merge(op, totals[i], next);
        }
      }
    });
  }

  template <class Visitor>
  STRIDEMESH_THREAD_CODE void on_op(const Visitor& visitor) const {
    if constexpr (Fold::kAdds) {
      if (fold.op == ReduceOp::sum) return visitor(ReduceTag<ReduceOp::sum>{});
      if (fold.op == ReduceOp::prod) return visitor(ReduceTag<ReduceOp::prod>{});
    }
    if constexpr (!kIsComplex<T>) {
      if (fold.op == ReduceOp::max) return visitor(ReduceTag<ReduceOp::max>{});
      visitor(ReduceTag<ReduceOp::min>{});
    }
  }

  STRIDEMESH_THREAD_CODE static std::byte* in_shared(const Thread& thread, std::uint32_t lane,
                                                     std::uint32_t index) {
    return thread.shared + (lane * kThreads + index) * sizeof(Total);
  }
};

/// Where a launch writes: `out`, or one row of its size for each chunk.
template <class Launcher>
DenseTensor target_of(const ReduceGrid& grid, const DenseTensor& out, Launcher& launch) {
  if (grid.chunks == 1) return out;
  return {launch.scratch(grid.chunks * out.nbytes()),
          out.dtype(),
          {grid.chunks, out.numel()},
          {out.numel(), 1}};
}

/// `tensors` are the output and the input.
template <class Launcher>
void launch_reduce(ReduceOp op, std::span<const DenseTensor> tensors, Launcher& launch) {
  const DenseTensor& out = tensors[0];
  const Scalar identity = op == ReduceOp::sum ? Scalar(0) : identity_of(op, out.dtype());
  DenseTensor in = tensors[1];
  for (Dims shape = out.shape();; shape = {1, out.numel()}) {
    const ReduceGrid grid(shape, in, pack_lanes_of(in.dtype()));
    const DenseTensor target = target_of(grid, out, launch);
    std::byte* data = target.raw_data();
    visit_kinds<kAllKinds>(in.dtype(), [&]<class T>(T /*tag*/) {
      using Fold = ValueFold<T>;
      launch(ReduceKernel(grid, Fold{op, element_from<typename Fold::Total>(identity), data}));
    });
    if (grid.chunks == 1) return;
    in = target;
  }
}

/// `tensors` are the values, the indices and the input.
template <class Launcher>
void launch_arg_reduce(ReduceOp op, std::span<const DenseTensor> tensors, Launcher& launch) {
  DenseTensor in = tensors[2];
  DenseTensor chunk_indices;
  const Scalar identity = identity_of(op, in.dtype());
  const std::int64_t outputs = tensors[0].numel();
  for (Dims shape = tensors[0].shape();; shape = {1, outputs}) {
    const ReduceGrid grid(shape, in, best_lanes_of(in.dtype()));
    const DenseTensor values = target_of(grid, tensors[0], launch);
    const DenseTensor indices = target_of(grid, tensors[1], launch);
    const BestOutputs to{values.raw_data(), indices.raw_data(), chunk_indices.raw_data(),
                         WideDivisor(outputs)};
    visit_kinds<kOrdered>(in.dtype(), [&]<class T>(T /*tag*/) {
      const auto worst = element_from<ComputeType<T>>(identity);
      launch(ReduceKernel(grid, BestFold<T>{op, {worst, INT64_MAX}, to}));
    });
    if (grid.chunks == 1) return;
    in = values;
    chunk_indices = indices;
  }
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
