#pragma once

// New dense tensors with known values, and their way back to plain C++.

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

DenseTensor full(const Dims& shape, const Scalar& value, DType dtype = DType::float32,
                 Device device = {});
DenseTensor zeros(const Dims& shape, DType dtype = DType::float32, Device device = {});
DenseTensor ones(const Dims& shape, DType dtype = DType::float32, Device device = {});

/// With x's shape, dtype, device and memory layout.
DenseTensor empty_like(const DenseTensor& x);
DenseTensor zeros_like(const DenseTensor& x);
DenseTensor ones_like(const DenseTensor& x);
DenseTensor full_like(const DenseTensor& x, const Scalar& value);

/// 0, 1, ..., count - 1.
DenseTensor arange(std::int64_t count, DType dtype = DType::int64, Device device = {});

template <std::floating_point Count>
DenseTensor arange(Count count, DType dtype = DType::int64, Device device = {}) = delete;

/// start, start + step, ... short of `end`. By default integers give int64, and floats float32.
DenseTensor arange(const Scalar& start, const Scalar& end, const Scalar& step = 1,
                   std::optional<DType> dtype = std::nullopt, Device device = {});

/// Uniform in [0, 1), and standard normal. A value depends only on the seed, the dtype and its
/// row-major index; there is no generator with a state, so give each tensor its own seed.
DenseTensor rand(const Dims& shape, std::uint64_t seed, DType dtype = DType::float32,
                 Device device = {});
DenseTensor randn(const Dims& shape, std::uint64_t seed, DType dtype = DType::float32,
                  Device device = {});

/// A new host tensor that holds `values` in row-major order. `shape` may hold one -1.
template <Element T>
DenseTensor from_vector(const std::vector<T>& values, const Dims& shape = {-1}) {
  const auto count = static_cast<std::int64_t>(values.size());
  DenseTensor result = empty(detail::infer_shape("from_vector", {count}, shape), dtype_of<T>());
  std::copy(values.begin(), values.end(), result.data<T>());
  return result;
}

/// The elements in row-major order, cast to T.
template <Element T>
std::vector<T> to_vector(const DenseTensor& x) {
  const GradMode off(false);
  // Bytes of bool that are neither 0 nor 1 are mended by a cast.
  const DenseTensor values = x.dtype() == DType::bool_ ? to(x, DType::uint8) : x;
  const DenseTensor host = copy_(empty(x.shape(), dtype_of<T>()), values);
  return {host.data<T>(), host.data<T>() + host.numel()};
}

}  // namespace stridemesh
