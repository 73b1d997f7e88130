#pragma once

/// @file
/// Copies and writes on a DenseTensor. A write throws ValueError if its target is read-only,
/// overlaps itself, or is a leaf outside no_grad().

#include <optional>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh {

/// Writes `source` into `target`, across devices too. If the two overlap, the source is read first.
/// @param source It is broadcast and cast to fit the target.
/// @return The target.
/// @throws ValueError if the source does not broadcast to the target's shape.
///
/// @code
/// const sm::DenseTensor a = sm::arange(4);
/// sm::copy_(a, sm::flip(a, {0}));
/// assert(sm::to_vector<int>(a) == std::vector({3, 2, 1, 0}));
/// @endcode
DenseTensor copy_(const DenseTensor& target, const DenseTensor& source);

/// copy_() for each pair. Every source is read as it was before any target is written.
void copy_many_(const std::vector<DenseTensor>& targets, const std::vector<DenseTensor>& sources);

/// Sets every element to `value`, and returns the target.
/// @throws ValueError if `value` is outside an integer dtype's range.
/// @throws TypeError if its imaginary part would be lost.
DenseTensor fill_(const DenseTensor& target, const Scalar& value);

/// A writable copy that fills one block, in the order of the memory layout of `x`.
DenseTensor clone(const DenseTensor& x);

/// A tensor that fills one block of memory, in the order `layout`.
/// @aliases It returns `x` itself if `x.is_contiguous(layout)`.
DenseTensor contiguous(const DenseTensor& x, MemoryLayout layout = MemoryLayout::nchw);

/// Casts to a dtype, or copies to a device. Given a type of device that `x` is not on, it takes the
/// first such device.
/// @aliases It returns `x` itself if nothing changes.
/// @throws TypeError if there is no such cast.
/// @throws DeviceError if the device is missing.
DenseTensor to(const DenseTensor& x, DType dtype);
DenseTensor to(const DenseTensor& x, Device device);
DenseTensor to(const DenseTensor& x, DeviceType type);

/// The same elements, in row-major order, under another shape.
/// @param shape It may hold one -1, which stands for the size that fits.
/// @aliases It is a view if the strides allow one, and otherwise a copy.
/// @throws ValueError if the number of elements differs.
DenseTensor reshape(const DenseTensor& x, const Dims& shape);

/// reshape() that merges the dims from `start_dim` to `end_dim`.
template <TensorLike T>
T flatten(const T& x, std::int64_t start_dim = 0, std::int64_t end_dim = -1) {
  return reshape(x, detail::flattened_shape(x.shape(), start_dim, end_dim));
}

/// The value of a tensor with one element.
/// @throws ValueError if it has more or none.
Scalar item(const DenseTensor& x);

namespace detail {

void check_pairs(std::size_t targets, std::size_t sources);

/// A tensor of an opaque dtype, as kernels get it.
DenseTensor as_bytes(DenseTensor x);

/// copy_ with no checks, for tensors of one shape that share no element.
void copy_disjoint(const DenseTensor& target, const DenseTensor& source);

/// out = op(a, b), with no checks, for tensors of one shape, dtype and device.
void combine_into(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b, ReduceOp op);

/// A view with one copy of each repeated element.
DenseTensor without_repeats(DenseTensor x);

/// A copy of x to read from, in which repeated elements stay repeated.
DenseTensor snapshot(const DenseTensor& x);

/// Whether both name the same elements at the same indices.
bool same_elements(const DenseTensor& a, const DenseTensor& b);

DenseTensor retagged(const DenseTensor& x, MemoryLayout layout);

/// How many leading dims of size 1 an assignment drops from its source, as NumPy does. Refuses a
/// source that does not then broadcast to `target`.
int check_assignable(std::string_view op, const Dims& target, const Dims& source);

/// `source` as a view of the shape that it is assigned to.
template <TensorLike T>
T broadcast_source(std::string_view op, T source, const Dims& shape) {
  for (int n = check_assignable(op, shape, source.shape()); n > 0; --n) {
    source = select(source, 0, 0);
  }
  return expand(source, shape);
}

/// view(), or nothing where it would throw for want of fitting strides.
std::optional<DenseTensor> try_view(const DenseTensor& x, const Dims& shape);

}  // namespace detail
}  // namespace stridemesh
