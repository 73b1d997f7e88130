#pragma once

// Elements as numbers of more precision than any dtype, and kernels called as the ops call them.

#include <complex>
#include <string_view>
#include <vector>

#include <stridemesh/kernels/element_op.h>

#include "kernels/strided.h"

namespace stridemesh::test {

using Real = long double;
using Number = std::complex<Real>;

std::vector<DType> dtypes_with(detail::Kinds kinds);

Number number_of(const Scalar& value);
/// An integer must fit in 64 bits, and then wraps.
Scalar scalar_of(Number value, DType dtype);

/// The elements in row-major order, from any device.
std::vector<Number> numbers_of(const DenseTensor& x);
void set_numbers(const DenseTensor& host, const std::function<Number()>& next);

Real random_real(Random& random, Real low, Real high);

/// The most that rounding changes a number, relative to it. 0 for integers.
Real rounding_of(DType dtype);

/// Whether `got` is within `slack` of `wanted`, but for the rounding to `dtype`.
bool is_near(Number got, Number wanted, DType dtype, Real slack);

/// Runs a kernel on copies of host tensors on `device`, and returns those copies. Tensors on one
/// storage stay so.
std::vector<DenseTensor> run_kernel(std::string_view op, Device device,
                                    const std::vector<DenseTensor>& tensors,
                                    const std::vector<Scalar>& attributes = {});

/// A contiguous host tensor of random bytes, inside more of them.
DenseTensor guarded_output(Random& random, const Dims& shape, DType dtype);

/// Whether `after` differs from `before` only in its elements.
testing::AssertionResult guards_are_intact(const DenseTensor& after, const DenseTensor& before);

/// Runs `body` with this many OpenMP threads, which then share even small work.
void with_threads(int threads, const std::function<void()>& body);

}  // namespace stridemesh::test
