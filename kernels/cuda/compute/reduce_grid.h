#pragma once

// How a reduction is shared out among threads.
//
// Threads load packs along the input's densest loop, which is either reduced ("inner") or kept. A
// step is one pack's worth of the reduced loops. A slot is one chunk of the steps, for one output
// or, if the packs are kept, for a pack of outputs. Up to 32 threads, its ways, take a slot's steps
// in turn. With several chunks, each gives a partial result, and a further launch reduces those.
//
// All of this follows from shapes and strides, not from addresses or the type of GPU, and nothing
// is atomic. So every replica adds in the same order.

#include <stridemesh/kernels/cuda/indexing.h>

namespace stridemesh::detail::cuda {

struct ReduceGrid {
  /// The operands of `slots`, the first two of which `steps` has too.
  enum : std::uint8_t { kInBytes, kFirstLane, kOutput, kFirstStep };

  /// `out_shape` has size 1 on the reduced dims.
  ReduceGrid(const Dims& out_shape, const DenseTensor& in, int pack_lanes);

  STRIDEMESH_THREAD_CODE int slots_per_block() const { return kThreads >> way_bits; }

  const std::byte* data;
  bool inner = false;
  std::int64_t row_size = 0;      ///< Of the densest loop.
  std::int64_t lane_bytes = 0;    ///< Its stride in the input.
  std::int64_t lane_outputs = 0;  ///< And in the output.
  WideNest<4> slots;              ///< Outputs count on through the chunks.
  WideNest<2> steps;
  std::int64_t chunks = 1;
  std::int64_t chunk_steps = 0;
  int way_bits = 0;
  /// Whether neighbouring threads are ways of one slot, or else the same way of several.
  bool ways_adjoin = false;

 private:
  void share_out();
};

}  // namespace stridemesh::detail::cuda
