// Highway includes this file again for each instruction set.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/compute/layer_loops.h>
#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/cpu/compute/targets.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "stridemesh/kernels/cpu/compute/layer_loops.cpp"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#if HWY_NATIVE_FMA && HWY_HAVE_FLOAT64
#include <stridemesh/kernels/cpu/compute/layer_blocks.inc>
#include <stridemesh/kernels/cpu/compute/layer_maps.inc>
#include <stridemesh/kernels/cpu/compute/layer_rows.inc>
#endif

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

#if HWY_NATIVE_FMA && HWY_HAVE_FLOAT64
void run_task(const layers::Job& any_job, const LayerTask& task) {
  std::visit(
      [&](const auto& job) {
        if (task.dtype == DType::float32) return blocks::run<blocks::AllFloat32>(job, task);
        if (task.dtype == DType::bfloat16) return blocks::run<blocks::AllBFloat16>(job, task);
        blocks::run<blocks::AnyFloats>(job, task);
      },
      any_job);
  if (task.streams) hwy::FlushStream();
}

void get_layer_loop(LayerLoop* loop) { *loop = run_task; }
#else
void get_layer_loop(LayerLoop* loop) { *loop = nullptr; }
#endif

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridemesh::detail::cpu {

HWY_EXPORT(get_layer_loop);

LayerLoop layer_loop([[maybe_unused]] std::int64_t width) {
  LayerLoop loop = nullptr;
  HWY_DYNAMIC_DISPATCH(get_layer_loop)(&loop);
#if HWY_TARGETS & HWY_AVX2
  // In a narrow row, a last block that is short costs AVX-512 more than the others save.
  if (loop != nullptr && width < 4 * kLayerStep && width % kLayerStep != 0) return N_AVX2::run_task;
#endif
  return loop;
}

}  // namespace stridemesh::detail::cpu
#endif
