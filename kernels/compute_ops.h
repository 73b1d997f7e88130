#pragma once

// The kernels behind arithmetic. Their tensors are on one device, have any signed strides unless
// noted, and no output is empty or overlaps itself. Each is registered under the dtype of its last
// tensor. A result's bits follow from the values, shapes and strides alone, never from addresses
// or the number of threads, so that replicas agree. float16 and bfloat16 compute in float32.
//
//   op             tensors               attributes
//   add, exp, ...  out, inputs           the numbers among the inputs
//   sum, prod,
//   amax, amin     out, in
//   argmax, argmin values, indices, in   dim
//   matmul         out, a, b
//   matmul_wide    out, a, b
//   rand, randn    out                   seed, first, one step per dim
//   arange         out                   start, step, first
//
// Elementwise (element_op.h lists them). All tensors have one shape, and the inputs one dtype, but
// for the first of `where`, which is bool. An input without storage stands for the next attribute,
// which has that dtype, or float32 in place of a narrower float. `out` may be exactly an input.
// Integers wrap; floor_divide and remainder round toward minus infinity and give 0 for a divisor
// of 0; an integer to a negative power is 0 unless it is 1 or -1. minimum, maximum, clamp(x, low,
// high) and relu keep NaN. gelu is the exact one. A `*_grad` takes (x, dout).
//
// Reductions. The outputs are contiguous and have the shape of `in`, with size 1 on the reduced
// dims; `in` may be empty there, which gives the identity. sum and prod write sum_dtype_of(); the
// rest keep the dtype. amax and amin keep NaN. argmax and argmin reduce one dim that is not empty,
// and give the first best value, or the first NaN, with its int64 index.
//
// matmul. Shapes are (batch..., m, n), (batch..., m, k) and (batch..., k, n), with k > 0 and one
// dtype. `out` is contiguous; the matrices of a and b pass blas_form(), and their batch strides are
// free, 0 included. matmul_wide takes float16 or bfloat16 and writes float32. Only CUDA has it, to
// keep partial values exact without leaving the 16-bit tensor cores. The CPU's matmul does the same
// if `out` is float32.
//
// Creation. `out` is contiguous. Its element (i0, i1, ...) has the number first + i0 * step0 + ...,
// and its random value depends on the seed, the dtype and that number alone. arange writes
// start + (first + i) * step, worked out in int64 or float64, as its attributes are given.

#include <cstdint>
#include <optional>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail {

constexpr DType sum_dtype_of(DType dtype) {
  return dtype == DType::bool_ || is_integer(dtype) ? DType::int64 : accumulator_of(dtype);
}

/// How BLAS reads a matrix in row-major terms.
struct BlasForm {
  bool transposed;
  std::int64_t leading;  ///< The elements from one row to the next, or one column if transposed.
};

/// The form of x's last two dims, or none if they must be copied first.
inline std::optional<BlasForm> blas_form(const DenseTensor& x) {
  for (const bool transposed : {false, true}) {
    const int inner = x.ndim() - (transposed ? 2 : 1);
    const int outer = x.ndim() - (transposed ? 1 : 2);
    const std::int64_t length = x.shape()[inner];
    const std::int64_t leading = x.shape()[outer] > 1 ? x.strides()[outer] : length;
    if ((length == 1 || x.strides()[inner] == 1) && leading >= length && leading <= INT32_MAX) {
      return BlasForm{transposed, leading};
    }
  }
  return std::nullopt;
}

}  // namespace stridemesh::detail
