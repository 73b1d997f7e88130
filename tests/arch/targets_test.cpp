// The CPU gets the best kernels that it can run, and the other tests reach all of them.

#include <set>

#include <gmock/gmock.h>

#include <stridemesh/kernels/cpu/compute/layer_loops.h>
#include <stridemesh/kernels/cpu/compute/loops.h>

#include "kernels/strided.h"

namespace stridemesh::test {
namespace {

/// How many of AVX2, AVX-512 and NEON this CPU has.
std::size_t vector_instruction_sets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") == 0) return 0;
  return __builtin_cpu_supports("avx512bw") != 0 ? 2 : 1;
#elif defined(__aarch64__)
  return 1;
#else
  return 0;
#endif
}

TEST(CpuTargets, EachInstructionSetHasItsComputeKernels) {
  std::vector<detail::cpu::LayerLoop> layer_loops;
  std::set<detail::cpu::RowFunction> rows;
  for_each_simd_target([&] {
    if (detail::cpu::layer_loop() == nullptr) return;
    layer_loops.push_back(detail::cpu::layer_loop());
    rows.insert(detail::cpu::vector_loops().row(detail::ElementOp::exp, DType::float32));
  });
  EXPECT_EQ(rows.size(), vector_instruction_sets());
  ASSERT_EQ(std::set(layer_loops.begin(), layer_loops.end()).size(), vector_instruction_sets());
  EXPECT_EQ(detail::cpu::layer_loop(), layer_loops.empty() ? nullptr : layer_loops.front());
}

#ifdef __aarch64__
TEST(CpuTargets, ArmCopiesWithNeon) {
  EXPECT_THAT(detail::cpu::simd_name(), testing::StartsWith("NEON"));
}
#endif

}  // namespace
}  // namespace stridemesh::test
