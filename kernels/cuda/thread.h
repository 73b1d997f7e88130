#pragma once

// What a kernel is, and how it touches memory.
//
// A kernel is a plain struct of arguments with a member `blocks` and a constant `kSharedBytes`.
// Each of its threads calls run(). If it has shared memory, its block then meets at a barrier and
// each thread calls finish(). A launcher is anything that does this when called with a kernel:
// launcher.cuh has the GPU's, and tests/emulator steps through the threads on the host.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include <stridemesh/dense/small_float.h>

#ifdef __CUDACC__
#define STRIDEMESH_THREAD_CODE __device__ __forceinline__
#define STRIDEMESH_CALLED_CODE __device__ __noinline__
#else
#define STRIDEMESH_THREAD_CODE inline
#define STRIDEMESH_CALLED_CODE
#endif

// Unrolling keeps small arrays in registers; loops over kernel arguments are better left rolled.
#ifdef __CUDA_ARCH__
#define STRIDEMESH_UNROLLED _Pragma("unroll")
#define STRIDEMESH_ROLLED _Pragma("unroll 1")
#else
#define STRIDEMESH_UNROLLED
#define STRIDEMESH_ROLLED
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

inline constexpr int kThreads = 256;
/// A thread starts this many loads before it uses the first, to cover the latency of memory.
inline constexpr int kItemsPerThread = 4;
inline constexpr int kItemsPerBlock = kThreads * kItemsPerThread;

struct Thread {
  std::uint32_t block;
  std::uint32_t index;
  std::byte* shared;

  /// This thread's k-th item within its block. Neighbouring threads get neighbouring items.
  STRIDEMESH_THREAD_CODE std::uint32_t local_item(int k) const { return k * kThreads + index; }
  STRIDEMESH_THREAD_CODE std::uint32_t item(int k) const {
    return block * kItemsPerBlock + local_item(k);
  }
};

/// Elements that move in one access.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes) Pack {
  T lane[kLanes];
};

/// The widest access.
using Word = Pack<std::uint32_t, 4>;
inline constexpr int kWordBytes = sizeof(Word);

/// An element that is only moved.
template <int kBytes>
using Unit = std::conditional_t<
    kBytes == 1, std::uint8_t,
    std::conditional_t<kBytes == 2, std::uint16_t,
                       std::conditional_t<kBytes == 4, std::uint32_t,
                                          std::conditional_t<kBytes == 8, std::uint64_t, Word>>>>;

#ifdef __CUDACC__

/// nvcc moves a struct member by member, but a built-in type of its size in one instruction.
template <class T>
using Moved = std::conditional_t<sizeof(T) != alignof(T), T,
                                 std::conditional_t<sizeof(T) == 16, uint4, Unit<sizeof(T)>>>;

template <class T>
STRIDEMESH_THREAD_CODE T load(const std::byte* address) {
  const Moved<T> value = *reinterpret_cast<const Moved<T>*>(address);
  return same_bits<T>(value);
}

template <class T>
STRIDEMESH_THREAD_CODE void store(std::byte* address, const T& value) {
  *reinterpret_cast<Moved<T>*>(address) = same_bits<Moved<T>>(value);
}

STRIDEMESH_THREAD_CODE void atomic_add(std::byte* address, std::uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
}

#else

/// Where the host finds these bytes. Whoever runs kernels there defines it, and sees every access.
std::byte* observe_access(const std::byte* address, std::size_t bytes, std::size_t alignment,
                          bool is_store);

template <class T>
T load(const std::byte* address) {
  T value;
  memcpy(&value, observe_access(address, sizeof(T), alignof(T), false), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* address, const T& value) {
  memcpy(observe_access(address, sizeof(T), alignof(T), true), &value, sizeof(T));
}

inline void atomic_add(std::byte* address, std::uint64_t value) {
  store(address, load<std::uint64_t>(address) + value);
}

#endif

template <class T>
STRIDEMESH_THREAD_CODE T lesser(T a, T b) {
  return b < a ? b : a;
}

/// How far `address` lies past a multiple of `alignment`.
STRIDEMESH_THREAD_CODE int misalignment(const std::byte* address, int alignment = kWordBytes) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) & (alignment - 1));
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
