#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <stridemesh/dense/scalar.h>

namespace stridemesh {

/// How partial values are combined. Integers wrap, and max and min keep NaN. On bool, sum and max
/// are "or", and prod and min are "and".
enum class ReduceOp : std::uint8_t { sum, prod, max, min };

/// The op's name, such as "sum". parse_reduce_op() reads it, and throws ValueError for an unknown
/// one.
std::string to_string(ReduceOp op);
ReduceOp parse_reduce_op(std::string_view name);

namespace detail {

/// Refuses max and min on complex dtypes.
void check_reducible(std::string_view op, ReduceOp reduce, DType dtype);

/// The value that leaves every other one unchanged. For float sums that is -0.
Scalar identity_of(ReduceOp reduce, DType dtype);

/// The dtype in which a chain of reductions is carried: float32 for narrower floats.
constexpr DType accumulator_of(DType dtype) {
  return is_floating_point(dtype) && element_size(dtype) < 4 ? DType::float32 : dtype;
}

}  // namespace detail
}  // namespace stridemesh
