// Choices that decide only speed, so that no test of values would notice them going wrong.

#include <set>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tile_shape.h>

#include "kernels/strided.h"

namespace stridemesh::test {
namespace {

using detail::CopyClass;

detail::CopyPlan plan_from(const DenseTensor& x) {
  return detail::plan_copy(empty(x.shape(), x.dtype()), x);
}

TEST(LoopPlan, MergesOperandsThatAgreeOnAnyOrder) {
  const auto scrambled = [] { return flip(permute(empty({3, 1, 4, 5}), {2, 0, 3, 1}), {1}); };
  const detail::LoopPlan plan = detail::plan_loops(std::array{scrambled(), scrambled()});
  ASSERT_EQ(plan.loops.size(), 1);
  EXPECT_EQ(plan.loops[0].size, 60);
  EXPECT_EQ(plan.loops[0].strides[1], 4);
  EXPECT_EQ(detail::plan_loops(std::array{empty({3, 0})}).count(), 0);
  EXPECT_EQ(detail::plan_loops(std::array{empty({})}).count(), 1);
}

TEST(LoopPlan, ClassifiesCopies) {
  const DenseTensor x = empty({20, 30});
  EXPECT_EQ(plan_from(narrow(x, 1, 3, 20)).kind, CopyClass::runs);
  EXPECT_EQ(plan_from(flip(x, {1})).kind, CopyClass::reversed);
  EXPECT_EQ(plan_from(transpose(x)).kind, CopyClass::transpose);
  EXPECT_EQ(plan_from(transpose(empty({20, 3}))).kind, CopyClass::interleave);
  EXPECT_EQ(plan_from(slice(x, 1, {{}, {}, 2})).kind, CopyClass::general);
  const detail::CopyPlan pairs = plan_from(permute(empty({20, 30, 2}), {1, 0, 2}));
  EXPECT_EQ(pairs.kind, CopyClass::transpose);
  EXPECT_EQ(pairs.element_bytes[0], 8);
}

TEST(CpuKernels, TilesHaveLongRunsOnBothSides) {
  constexpr std::int64_t kBytes = 64 << 10;
  for (const DenseTensor& x :
       {transpose(empty({1000, 3000}, DType::uint8)), transpose(empty({7, 9, 8, 6, 9, 10})),
        transpose(empty({90000, 3}))}) {
    const detail::LoopPlan tile = detail::cpu::first_tile(
        detail::plan_loops(std::array{empty(x.shape(), x.dtype()), x}), {kBytes, kBytes, kBytes});
    EXPECT_LE(tile.count() * element_size(x.dtype()), kBytes);
    for (const int operand : {0, 1}) {
      EXPECT_GE(detail::cpu::footprint_of(tile, operand).run_bytes, 128) << to_string(x);
    }
  }
}

TEST(CpuKernels, EachSimdTargetRunsItsOwnCode) {
  std::set<const void*> tables;
  for_each_simd_target([&] { tables.insert(&detail::cpu::simd()); });
  EXPECT_EQ(tables.size(), detail::cpu::simd_targets().size());
}

}  // namespace
}  // namespace stridemesh::test
