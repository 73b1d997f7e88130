#include <stridemesh/kernels/cpu/copy.h>
#include <stridemesh/kernels/cpu/elementwise.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// Shorter rows are cheaper to pack into one than to compute one by one.
constexpr std::int64_t kShortestRow = 32;

bool needs_packing(const LoopPlan& tile, int operand) {
  std::int64_t row = 1;
  for (const Loop& loop : tile.loops) {
    if (loop.strides[operand] != row * tile.element_bytes[operand]) return true;
    row *= loop.size;
    if (tile.loops[0].size >= kShortestRow) break;
  }
  return false;
}

class MapKernel final : public TileKernel {
 public:
  explicit MapKernel(const RowKernel& kernel) : kernel_(kernel) {}

  void run(const LoopPlan& tile, Lookahead& ahead) const override {
    LoopPlan packed = tile;
    for (int k = 0; k < tile.operands; ++k) {
      if (!needs_packing(tile, k)) continue;
      move_to_buffer(packed, k, operand_buffer(k));
      if (k > 0) copy_tile(copy_between(packed, k, tile, k), ahead);
    }
    LoopPlan rows = packed;
    merge_loops(rows);
    for_each_stretch(rows, 0, 1, rows.element_bytes[0], ahead, kernel_);
    if (packed.data[0] != tile.data[0]) copy_tile(copy_between(tile, 0, packed, 0), ahead);
  }

 private:
  const RowKernel& kernel_;
};

}  // namespace

void map_rows(const LoopPlan& plan, const RowKernel& kernel) { run_tiled(plan, MapKernel(kernel)); }

}  // namespace stridemesh::detail::cpu
