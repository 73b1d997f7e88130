#pragma once

// The elementwise ops: their names, their operands and the dtypes that they compute in.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <stridemesh/dense/dtype.h>

namespace stridemesh::detail {

enum class ElementOp : std::uint8_t {
  add,
  sub,
  mul,
  div,
  floor_divide,
  remainder,
  pow,
  neg,
  abs,
  exp,
  log,
  sqrt,
  rsqrt,
  tanh,
  sigmoid,
  relu,
  gelu,
  silu,
  minimum,
  maximum,
  clamp,
  eq,
  ne,
  lt,
  le,
  gt,
  ge,
  bitwise_and,
  bitwise_or,
  bitwise_xor,
  bitwise_not,
  where,
  relu_grad,
  gelu_grad,
  silu_grad,
};

/// A set of kinds of dtype. None holds a dtype that only moves: uint16 to uint64, and float8.
using Kinds = std::uint8_t;
inline constexpr Kinds kBools = 1;
inline constexpr Kinds kIntegers = 2;
inline constexpr Kinds kFloats = 4;
inline constexpr Kinds kComplexes = 8;
inline constexpr Kinds kReals = kIntegers | kFloats;
inline constexpr Kinds kInexact = kFloats | kComplexes;
inline constexpr Kinds kNumbers = kReals | kComplexes;
inline constexpr Kinds kOrdered = kBools | kReals;
inline constexpr Kinds kAllKinds = kBools | kNumbers;

constexpr Kinds kind_of(DType dtype) {
  if (dtype == DType::bool_) return kBools;
  if (is_complex(dtype)) return kComplexes;
  if (is_floating_point(dtype)) return element_size(dtype) > 1 ? kFloats : 0;
  return dtype == DType::uint8 || dtype >= DType::int8 ? kIntegers : 0;
}

struct ElementOpInfo {
  std::string_view name;
  int inputs;
  Kinds kinds;
};

/// In the order of ElementOp.
inline constexpr auto kElementOps = std::to_array<ElementOpInfo>({
    {"add", 2, kAllKinds},
    {"sub", 2, kNumbers},
    {"mul", 2, kAllKinds},
    {"div", 2, kInexact},
    {"floor_divide", 2, kReals},
    {"remainder", 2, kReals},
    {"pow", 2, kNumbers},
    {"neg", 1, kNumbers},
    {"abs", 1, kNumbers},
    {"exp", 1, kInexact},
    {"log", 1, kInexact},
    {"sqrt", 1, kInexact},
    {"rsqrt", 1, kInexact},
    {"tanh", 1, kInexact},
    {"sigmoid", 1, kInexact},
    {"relu", 1, kReals},
    {"gelu", 1, kFloats},
    {"silu", 1, kFloats},
    {"minimum", 2, kOrdered},
    {"maximum", 2, kOrdered},
    {"clamp", 3, kReals},
    {"eq", 2, kAllKinds},
    {"ne", 2, kAllKinds},
    {"lt", 2, kOrdered},
    {"le", 2, kOrdered},
    {"gt", 2, kOrdered},
    {"ge", 2, kOrdered},
    {"bitwise_and", 2, kBools | kIntegers},
    {"bitwise_or", 2, kBools | kIntegers},
    {"bitwise_xor", 2, kBools | kIntegers},
    {"bitwise_not", 1, kBools | kIntegers},
    {"where", 3, kAllKinds},
    {"relu_grad", 2, kFloats},
    {"gelu_grad", 2, kFloats},
    {"silu_grad", 2, kFloats},
});
static_assert(kElementOps.size() == static_cast<std::size_t>(ElementOp::silu_grad) + 1);

constexpr const ElementOpInfo& info_of(ElementOp op) {
  return kElementOps[static_cast<std::size_t>(op)];
}

constexpr bool is_comparison(ElementOp op) { return op >= ElementOp::eq && op <= ElementOp::ge; }

/// The dtype of a complex dtype's two parts; any other dtype is its own.
constexpr DType real_dtype_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::complex64 ? DType::float32 : DType::float64;
}

/// The output's dtype, when the op computes in `dtype`.
constexpr DType result_of(ElementOp op, DType dtype) {
  if (is_comparison(op)) return DType::bool_;
  return op == ElementOp::abs ? real_dtype_of(dtype) : dtype;
}

}  // namespace stridemesh::detail
