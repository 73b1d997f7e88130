#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include <stridemesh/kernels/cuda/compute/reduce_grid.h>

namespace stridemesh::detail::cuda {

ReduceGrid::ReduceGrid(const Dims& out_shape, const DenseTensor& in, int pack_lanes)
    : data(in.raw_data()) {
  LoopPlan kept;
  LoopPlan reduced;
  std::int64_t outputs = 1;
  for (int d = in.ndim() - 1; d >= 0; --d) {
    Loop loop{in.shape()[d], {in.strides()[d] * element_size(in.dtype())}};
    if (out_shape[d] > 1) loop.strides[kOutput] = outputs;
    (out_shape[d] > 1 ? kept : reduced).loops.push_back(loop);
    outputs *= out_shape[d];
  }
  const auto is_denser = [](const Loop& a, const Loop& b) {
    const auto spread = [](const Loop& loop) {
      const bool moves = loop.size > 1 && loop.strides[kInBytes] != 0;
      return moves ? std::abs(loop.strides[kInBytes]) : INT64_MAX;
    };
    return spread(a) < spread(b);
  };
  for (LoopPlan* plan : {&kept, &reduced}) {
    std::stable_sort(plan->loops.begin(), plan->loops.end(), is_denser);
    merge_loops(*plan);
  }

  inner = !is_denser(kept.loops[0], reduced.loops[0]);
  Loop& row = (inner ? reduced : kept).loops[0];
  row_size = row.size;
  lane_bytes = row.strides[kInBytes];
  lane_outputs = row.strides[kOutput];
  row.size = ceil_div(row.size, pack_lanes);
  row.strides[kFirstLane] = 1;
  for (std::int64_t& stride : row.strides) stride *= pack_lanes;

  for (const Loop& loop : kept.loops) slots.add(loop);
  for (const Loop& loop : reduced.loops) steps.add(loop);
  share_out();
  slots.add({chunks, {0, 0, outputs, chunk_steps}});
}

void ReduceGrid::share_out() {
  constexpr std::int64_t kBusyThreads = std::int64_t{1} << 18;  // They fill the largest GPUs.
  constexpr std::int64_t kWarp = 32;
  // A thread's steps: enough to pay for a further launch, and few enough for rounding errors to
  // stay small and for blocks to end at about the same time.
  constexpr std::int64_t kFewestSteps = 16;
  constexpr std::int64_t kMostSteps = 256;

  const std::int64_t width = slots.count();
  const std::int64_t length = steps.count();
  ways_adjoin = inner || width == 1;
  std::int64_t ways = std::clamp<std::int64_t>(length / kItemsPerThread, 1, kWarp);
  if (!ways_adjoin) {
    // Where it can, a warp reads neighbouring packs.
    ways =
        std::min({ways, ceil_div(kBusyThreads, width), width < kWarp ? kWarp : kThreads / kWarp});
  }
  while ((std::int64_t{2} << way_bits) <= ways) ++way_bits;
  ways = std::int64_t{1} << way_bits;
  if (length == 0) return;

  const std::int64_t rounds = ceil_div(length, ways);
  const std::int64_t wanted = std::min(ceil_div(kBusyThreads, width * ways), rounds / kFewestSteps);
  chunk_steps = ceil_div(rounds, std::max(wanted, ceil_div(rounds, kMostSteps))) * ways;
  chunks = ceil_div(length, chunk_steps);
}

}  // namespace stridemesh::detail::cuda
