#pragma once

// Copies and writes on DenseTensor.

#include <optional>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh {

/// Writes `source` into `target`, with broadcasting and a cast, across devices too. If they
/// overlap, the source is read first. Returns the target.
DenseTensor copy_(const DenseTensor& target, const DenseTensor& source);

/// Sets every element. Refuses a value that the dtype cannot hold. Returns the target.
DenseTensor fill_(const DenseTensor& target, const Scalar& value);

/// A writable copy that is one block in the order of x's memory layout.
DenseTensor clone(const DenseTensor& x);

/// x itself if it is one block in that order, else a copy that is.
DenseTensor contiguous(const DenseTensor& x, MemoryLayout layout = MemoryLayout::nchw);

/// x itself if nothing changes, else a copy.
DenseTensor to(const DenseTensor& x, DType dtype);
DenseTensor to(const DenseTensor& x, Device device);

/// A view if strides allow it, else a copy. `shape` may hold one -1.
DenseTensor reshape(const DenseTensor& x, const Dims& shape);

/// The value of a tensor with one element.
Scalar item(const DenseTensor& x);

namespace detail {

/// copy_ with no checks, for tensors of one shape that share no element.
void copy_disjoint(const DenseTensor& target, const DenseTensor& source);

/// out = op(a, b), with no checks, for tensors of one shape, dtype and device.
void combine_into(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b, ReduceOp op);

/// Whether both name the same elements at the same indices.
bool same_elements(const DenseTensor& a, const DenseTensor& b);

DenseTensor retagged(const DenseTensor& x, MemoryLayout layout);

/// How many leading dims of size 1 an assignment drops from its source, as NumPy does. Refuses a
/// source that does not then broadcast to `target`.
int check_assignable(std::string_view op, const Dims& target, const Dims& source);

}  // namespace detail
}  // namespace stridemesh
