// Highway includes this file again for each instruction set.

#include <algorithm>
#include <bit>

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cpu/simd.h>

// The transposes and the shuffles need vectors whose size is known when they are compiled.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3_DL - 1) | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
// It can shuffle bytes across a whole vector.
#define HWY_WANT_AVX3_DL

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "stridemesh/kernels/cpu/simd.cpp"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <stridemesh/kernels/cpu/simd_floats.inc>
#include <stridemesh/kernels/cpu/simd_moves.inc>
#include <stridemesh/kernels/cpu/simd_pieces.inc>
#include <stridemesh/kernels/cpu/simd_transpose.inc>

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

template <int kSize>
constexpr Moves kMoves{reverse<kSize>, repeat<kSize>, transpose<kSize>, split<kSize>, merge<kSize>};

constexpr SimdRoutines kRoutines{{kMoves<1>, kMoves<2>, kMoves<4>, kMoves<8>, kMoves<16>},
                                 copy_pieces<>,
                                 shuffle,
                                 kShuffleWidths,
                                 stream,
                                 end_streaming,
                                 find_widen,
                                 find_narrow,
                                 find_narrow_sums,
                                 find_combine,
                                 find_quantizing,
                                 weighted_sum};

void get_routines(const SimdRoutines** routines) { *routines = &kRoutines; }
const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridemesh::detail::cpu {

HWY_EXPORT(get_routines);
HWY_EXPORT(target_name);

const SimdRoutines& simd() {
  const SimdRoutines* routines = nullptr;
  HWY_DYNAMIC_DISPATCH(get_routines)(&routines);
  return *routines;
}

const char* simd_name() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

std::vector<std::int64_t> simd_targets() { return hwy::SupportedAndGeneratedTargets(); }

void force_simd_target(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }

}  // namespace stridemesh::detail::cpu
#endif
