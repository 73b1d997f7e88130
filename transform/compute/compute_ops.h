#pragma once

// The few steps from which the arithmetic of both tensor types is built.

#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <stridemesh/transform/compute/element_call.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {

template <class T>
struct ComputeOps;

/// `op` is the name that errors carry. Dims are already wrapped.
template <>
struct ComputeOps<DenseTensor> {
  using T = DenseTensor;

  /// Refuses two tensors that no op can take together.
  static void check_together(std::string_view op, const T& a, const T& b);
  /// `x` as an operand beside `leader`.
  static T beside(std::string_view op, const T& leader, const T& x);

  /// Writes to `out`, or to a new tensor if that is null.
  static T elementwise(const ElementSpec& spec, std::span<const Operand<T>> operands, const T* out);
  /// The dims stay, with size 1. Sums and products come in sum_dtype_of().
  static T reduce(std::string_view op, const T& x, ReduceOp how, const Dims& dims);
  /// Where the first largest or smallest element lies along `dim`, or else in row-major order. The
  /// dims stay, with size 1.
  static T find_best(std::string_view op, const T& x, ReduceOp how, std::optional<int> dim);
  /// For checked operands with at least 2 dims. `shape` is the result's.
  static T matmul(std::string_view op, const T& a, const T& b, const Dims& shape);

  /// x with nothing left to reduce. For a value that is read more than once.
  static T settled(std::string_view /*op*/, const T& x) { return x; }
  /// A tensor that broadcasts to x, on the ranks that hold those parts of x.
  static T placed_like(std::string_view /*op*/, const T& /*x*/, const T& value) { return value; }
  /// The int64 index along `dim`, as a tensor that broadcasts to x.
  static T positions(const T& x, int dim);
  /// Throws IndexError for a class that is neither `ignored` nor below `count`.
  static void check_classes(std::string_view op, const T& classes, std::int64_t count,
                            std::int64_t ignored);
  /// `value` as the gradient of x. It is copied unless it is new and fits.
  static T as_grad(std::string_view op, const T& x, const T& value, bool is_new);
};

/// The kernels' names, which are also the ops'.
std::string_view reduction_name(ReduceOp how);
std::string_view search_name(ReduceOp how);

DType reduced_dtype(ReduceOp how, DType dtype);
Dims reduced_shape(Dims shape, const Dims& dims);

// On local tensors, with outputs that are contiguous and no checks.
void reduce_into(const DenseTensor& out, const DenseTensor& x, ReduceOp how);
void matmul_into(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b);
/// The best values and their indices, for find_best. x is not empty.
std::pair<DenseTensor, DenseTensor> best_of(const DenseTensor& x, ReduceOp how,
                                            std::optional<int> dim);

/// Refuses a dtype that is of none of these kinds.
void check_kind(std::string_view op, DType dtype, Kinds kinds);

/// x with nothing left to reduce, and in float32 if it is a narrower float.
template <TensorLike T>
T widened(std::string_view op, const T& x) {
  return to(ComputeOps<T>::settled(op, x), accumulator_of(x.dtype()));
}

}  // namespace stridemesh::detail
