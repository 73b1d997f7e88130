#pragma once

/// @file
/// New dense tensors with known values, and their way back to plain C++. A negative size throws
/// ValueError, and a device that is missing or full throws DeviceError.

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

/// full(), zeros() and ones() set every element to `value`, 0 or 1.
DenseTensor full(const Dims& shape, const Scalar& value, DType dtype = DType::float32,
                 Device device = {});
DenseTensor zeros(const Dims& shape, DType dtype = DType::float32, Device device = {});
DenseTensor ones(const Dims& shape, DType dtype = DType::float32, Device device = {});

/// empty_like(), zeros_like(), ones_like() and full_like() take the shape, dtype, device and memory
/// layout of `x`.
DenseTensor empty_like(const DenseTensor& x);
DenseTensor zeros_like(const DenseTensor& x);
DenseTensor ones_like(const DenseTensor& x);
DenseTensor full_like(const DenseTensor& x, const Scalar& value);

/// 0, 1, ..., count - 1.
DenseTensor arange(std::int64_t count, DType dtype = DType::int64, Device device = {});

template <std::floating_point Count>
DenseTensor arange(Count count, DType dtype = DType::int64, Device device = {}) = delete;

/// `start`, `start + step` and so on, short of `end`.
/// @param dtype By default integers give int64, and floats give float32.
/// @throws ValueError if the steps do not lead from `start` to `end`.
DenseTensor arange(const Scalar& start, const Scalar& end, const Scalar& step = 1,
                   std::optional<DType> dtype = std::nullopt, Device device = {});

/// rand() is uniform in [0, 1), and randn() is standard normal.
/// @param seed A value depends only on the seed, the dtype and its row-major index. There is no
///     generator with a state, so give each tensor its own seed.
/// @throws TypeError unless the dtype is a float of 16 bits or more.
DenseTensor rand(const Dims& shape, std::uint64_t seed, DType dtype = DType::float32,
                 Device device = {});
DenseTensor randn(const Dims& shape, std::uint64_t seed, DType dtype = DType::float32,
                  Device device = {});

/// Copies `values` into a new host tensor, in row-major order.
/// @param shape It may hold one -1.
/// @throws ValueError if the shape does not fit the number of values.
///
/// @code
/// const sm::DenseTensor a = sm::from_vector<float>({1, 2, 3, 4}, {2, 2});
/// assert(sm::to_vector<int>(sm::transpose(a)) == std::vector({1, 3, 2, 4}));
/// @endcode
template <Element T>
DenseTensor from_vector(const std::vector<T>& values, const Dims& shape = {-1}) {
  const auto count = static_cast<std::int64_t>(values.size());
  DenseTensor result = empty(detail::infer_shape("from_vector", {count}, shape), dtype_of<T>());
  std::copy(values.begin(), values.end(), result.data<T>());
  return result;
}

/// Copies the elements from any device, in row-major order, and casts them to `T`.
template <Element T>
std::vector<T> to_vector(const DenseTensor& x) {
  const GradMode off(false);
  // Bytes of bool that are neither 0 nor 1 are mended by a cast.
  const DenseTensor values = x.dtype() == DType::bool_ ? to(x, DType::uint8) : x;
  const DenseTensor host = copy_(empty(x.shape(), dtype_of<T>()), values);
  return {host.data<T>(), host.data<T>() + host.numel()};
}

}  // namespace stridemesh
