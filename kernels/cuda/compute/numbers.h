#pragma once

// Between the elements in memory and the numbers that arithmetic works on.

#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/element_math.h>

namespace stridemesh::detail::cuda {

// Unlike a cast, arithmetic need not keep a NaN's bits, so these may use the GPU's instructions.

template <class T>
STRIDEMESH_THREAD_CODE ComputeType<T> widened(T element) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, Float16>) {
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(element.bits));
    return number;
  } else
#endif
    return quick_convert<ComputeType<T>>(element);
}

template <class T>
STRIDEMESH_THREAD_CODE T rounded(ComputeType<T> number) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (kIsSmallFloat<T>) {
    T element;
    if constexpr (std::is_same_v<T, Float16>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(element.bits) : "f"(number));
    } else {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(element.bits) : "f"(number));
    }
    return element;
  } else
#endif
    return quick_convert<T>(number);
}

template <class T>
T element_from(const Scalar& value) {
  T element;
  memcpy(&element, value.to(kElementDType<T>).data(), sizeof(T));
  return element;
}

template <class T, Kinds kKinds>
inline constexpr bool kIsOfKinds = (kind_of(kElementDType<T>) & kKinds) != 0;

/// The elements of a pack. Narrow integers are rare in arithmetic, and a kernel's code, and so its
/// build time, grows with its lanes.
constexpr int pack_lanes_of(DType dtype) {
  return std::min(static_cast<int>(kWordBytes / element_size(dtype)), is_integer(dtype) ? 4 : 8);
}

/// visit_dtype, compiled for the dtypes of these kinds alone. The registry admits no others.
template <Kinds kKinds, class Visitor>
void visit_kinds(DType dtype, const Visitor& visitor) {
  visit_dtype(dtype, [&]<class T>(T tag) {
    if constexpr (kIsOfKinds<T, kKinds>) visitor(tag);
  });
}

}  // namespace stridemesh::detail::cuda
