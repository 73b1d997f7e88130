#pragma once

// An argument of an elementwise op: a tensor or a number.

#include <concepts>
#include <type_traits>

#include <stridemesh/dense/derived_views.h>

namespace stridemesh {

template <class T>
concept TensorOrNumber = TensorLike<T> || std::convertible_to<T, Scalar>;

namespace detail {

/// What decides an op's shape and dtype.
struct OperandInfo {
  DType dtype;
  const Dims* shape = nullptr;  ///< Null for a number.
  Scalar number = false;
};

/// Refers to its tensor, which must outlive it.
template <TensorLike T>
struct Operand : OperandInfo {
  const T* tensor = nullptr;
  const DenseTensor* whole = nullptr;  ///< Beside sharded operands: one that every rank has.

  template <TensorLike Given>
  Operand(const Given& x) : OperandInfo{x.dtype(), &x.shape()} {
    if constexpr (std::same_as<Given, T>) {
      tensor = &x;
    } else {
      whole = &x;
    }
  }
  Operand(const Scalar& value) : OperandInfo{value.dtype(), nullptr, value} {}
  template <Element Number>
  Operand(Number value) : Operand(Scalar(value)) {}
};

template <class... Args>
struct WidestTensor {
  using Type = DenseTensor;
};
template <class First, class... Rest>
struct WidestTensor<First, Rest...> {
  using Type = std::conditional_t<TensorLike<First> && !std::same_as<First, DenseTensor>, First,
                                  typename WidestTensor<Rest...>::Type>;
};

/// DistTensor if one of the arguments is, else DenseTensor.
template <class... Args>
using TensorOf = typename WidestTensor<Args...>::Type;

template <class... Args>
concept Operands = (TensorOrNumber<Args> && ...) && (TensorLike<Args> || ...);

}  // namespace detail
}  // namespace stridemesh
