#pragma once

// The Highway targets of the compute kernels. Include it before any header of Highway.
//
// They need vectors of a fixed size with fused multiply-add: AVX2, AVX-512 or NEON. Other CPUs get
// the plain loops. What came after the first AVX-512 adds no instruction that they use.
#define HWY_DISABLED_TARGETS                                                                 \
  ((HWY_AVX3 - 1) | HWY_SSE4 | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | \
   HWY_RVV)

// Highway's dispatch has the targets of its file built in, and simd.cpp has others. Unless it is
// inlined at -O0 too, the linker keeps one copy for both, which then calls a missing target.
#include <hwy/base.h>
#pragma push_macro("HWY_INLINE")
#undef HWY_INLINE
#define HWY_INLINE inline __attribute__((always_inline))
#include <hwy/targets.h>
#pragma pop_macro("HWY_INLINE")
