#pragma once

// Random strided tensors inside guard bytes, and a plain index loop over them.

#include <functional>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::test {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}
  std::uint64_t bits() { return engine_(); }
  /// Both ends included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(bits() % (high - low + 1));
  }
  bool one_in(std::int64_t count) { return between(1, count) == 1; }
  DType dtype() { return kAllDTypes[between(0, kAllDTypes.size() - 1)]; }
  Dims permutation(int ndim);

 private:
  std::mt19937_64 engine_;
};

/// Where each element lies in the storage, in row-major order.
std::vector<std::int64_t> positions_of(const DenseTensor& x);

/// Up to six dims of at most `max_count` elements in all, with the sizes at which kernels branch.
Dims random_shape(Random& random, std::int64_t max_count);

/// A host tensor of random bytes, in any order of dims, with gaps, flips and an odd offset. An
/// input may also repeat elements. Its storage has more random bytes on both sides.
DenseTensor random_tensor(Random& random, const Dims& shape, DType dtype, bool is_input);

DenseTensor random_bytes(Random& random, const Dims& shape, DType dtype);

/// x on a copy of its whole storage. No kernel takes part.
DenseTensor with_storage_on(const DenseTensor& x, Device device);

inline std::byte* element_at(const DenseTensor& x, std::int64_t position) {
  return x.storage().data() + position * element_size(x.dtype());
}

/// Compares the whole storages, bit for bit. With `any_nan`, elements may be different NaNs.
testing::AssertionResult same_storage(const DenseTensor& actual, const DenseTensor& expected,
                                      bool any_nan = false);

void for_each_simd_target(const std::function<void()>& body);

/// Runs `body` once on other devices. On the CPU, runs it for each instruction set, as is and with
/// thresholds so low that small tensors are tiled, streamed and threaded. Each run has its seed.
void for_each_engine(Device device, const std::function<void(Random&)>& body);

}  // namespace stridemesh::test
