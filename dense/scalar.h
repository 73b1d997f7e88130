#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/small_float.h>

namespace stridemesh {
namespace detail {

/// std::complex, named without its slow header.
template <class T>
concept ComplexNumber = std::floating_point<typename T::value_type> && requires(T z) {
  z.imag();
};

template <class T>
concept NarrowFloat = std::same_as<T, Float16> || std::same_as<T, BFloat16> ||
    std::same_as<T, Float8E4M3FN> || std::same_as<T, Float8E5M2>;

}  // namespace detail

/// A C++ type that a tensor can hold: bool, an integer, a float or a std::complex.
template <class T>
concept Element = (std::is_arithmetic_v<T> && sizeof(T) <= 8) || detail::NarrowFloat<T> ||
                  (detail::ComplexNumber<T> && sizeof(T) <= 16);

/// The dtype of the C++ type `T`.
template <Element T>
constexpr DType dtype_of() {
  if constexpr (std::same_as<T, bool>) {
    return DType::bool_;
  } else if constexpr (std::integral<T>) {
    constexpr auto kFirst = static_cast<int>(std::is_signed_v<T> ? DType::int8 : DType::uint8);
    return static_cast<DType>(kFirst + __builtin_ctz(sizeof(T)));
  } else if constexpr (std::floating_point<T>) {
    return sizeof(T) == 4 ? DType::float32 : DType::float64;
  } else if constexpr (detail::ComplexNumber<T>) {
    return sizeof(T) == 8 ? DType::complex64 : DType::complex128;
  } else if constexpr (sizeof(T) == 2) {
    return std::same_as<T, Float16> ? DType::float16 : DType::bfloat16;
  } else {
    return std::same_as<T, Float8E5M2> ? DType::float8_e5m2 : DType::float8_e4m3fn;
  }
}

/// One number of any dtype, kept exactly. Every C++ number converts to it.
/// @code
/// const sm::Scalar total = sm::item(sm::sum(sm::arange(5)));
/// assert(total.dtype() == sm::DType::int64 && total.to<int>() == 10);
/// @endcode
class Scalar {
 public:
  /// Keeps `value` with its own dtype.
  template <Element T>
  Scalar(T value) : dtype_(dtype_of<T>()) {
    std::memcpy(bytes_.data(), &value, sizeof(T));
  }

  /// Reads one element of `dtype` from host memory, aligned or not.
  Scalar(DType dtype, const void* element);

  /// The dtype in which the number is kept.
  DType dtype() const { return dtype_; }
  /// The element's bytes.
  const std::byte* data() const { return bytes_.data(); }

  /// Casts to a dtype or to `T`, as a tensor's elements are cast.
  Scalar to(DType dtype) const;

  template <Element T>
  T to() const {
    T value;
    const Scalar cast = dtype_ == dtype_of<T>() ? *this : to(dtype_of<T>());
    memcpy(static_cast<void*>(&value), cast.data(), sizeof(T));
    return value;
  }

 private:
  alignas(8) std::array<std::byte, 16> bytes_{};
  DType dtype_;
};

/// The number as text.
std::string to_string(const Scalar& value);

namespace detail {
/// Scalar::to, but refuses a value outside an integer dtype's range, and a lost imaginary part.
Scalar checked_cast(std::string_view op, const Scalar& value, DType dtype);
}  // namespace detail

}  // namespace stridemesh
