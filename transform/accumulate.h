#pragma once

#include <functional>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/kernels/window_sums.h>

namespace stridemesh::detail {

/// Splits `tangled`, which may overlap itself, into views that do not, and calls `visit` with each
/// and with the same indices of `other`.
void for_each_untangled(const DenseTensor& tangled, const DenseTensor& other,
                        const std::function<void(const DenseTensor&, const DenseTensor&)>& visit);

/// target += source, for tensors of one shape, dtype and device. Where the target overlaps itself,
/// every term is added, in a fixed order and with no atomics.
void accumulate_(const DenseTensor& target, const DenseTensor& source);

/// Sets each element of `out` to the sum of the windows that cover it, carried in
/// accumulator_of(out.dtype()). `windows` is shaped as a result of unfold, and has any dtype.
void sum_windows_into(const DenseTensor& out, const DenseTensor& windows, WindowPlace place);

}  // namespace stridemesh::detail
