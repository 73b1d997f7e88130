#pragma once

// The C library's functions on real floats. They are not among the kernels that a device supplies:
// only the CPU and CUDA have them. They take their operands as the elementwise kernels do.

#include <cmath>
#include <cstdint>
#include <span>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

// clang-format off
enum class MathOp : std::uint8_t {
  sin, cos, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh, erf, erfc,
  expm1, log1p, log2, log10, floor, ceil, trunc, round,
  atan2, hypot, copysign,
};
// clang-format on

inline constexpr std::size_t kMathOpCount = static_cast<std::size_t>(MathOp::copysign) + 1;

/// `b` counts from atan2 on.
template <class T>
STRIDEMESH_HOST_DEVICE T math_value(MathOp op, T a, T b) {
  // clang-format off
  switch (op) {
    case MathOp::sin: return std::sin(a);
    case MathOp::cos: return std::cos(a);
    case MathOp::tan: return std::tan(a);
    case MathOp::asin: return std::asin(a);
    case MathOp::acos: return std::acos(a);
    case MathOp::atan: return std::atan(a);
    case MathOp::sinh: return std::sinh(a);
    case MathOp::cosh: return std::cosh(a);
    case MathOp::asinh: return std::asinh(a);
    case MathOp::acosh: return std::acosh(a);
    case MathOp::atanh: return std::atanh(a);
    case MathOp::erf: return std::erf(a);
    case MathOp::erfc: return std::erfc(a);
    case MathOp::expm1: return std::expm1(a);
    case MathOp::log1p: return std::log1p(a);
    case MathOp::log2: return std::log2(a);
    case MathOp::log10: return std::log10(a);
    case MathOp::floor: return std::floor(a);
    case MathOp::ceil: return std::ceil(a);
    case MathOp::trunc: return std::trunc(a);
    case MathOp::round: return std::rint(a);
    case MathOp::atan2: return std::atan2(a, b);
    case MathOp::hypot: return std::hypot(a, b);
    default: return std::copysign(a, b);
  }
  // clang-format on
}

void math_on_cpu(MathOp op, std::span<const DenseTensor> tensors, std::span<const Scalar> numbers);
void math_on_gpu(MathOp op, std::span<const DenseTensor> tensors, std::span<const Scalar> numbers);

}  // namespace stridemesh::detail
