#pragma once

// Arithmetic on DistTensor. transform/compute defines the ops for both tensor types. The ranks of
// the operands' mesh call an op together, and docs/compute.md says when it communicates.

#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/compute/layer_grads.h>

namespace stridemesh {

/// As for DenseTensor, in compute_ops.h.
template <>
struct detail::ComputeOps<DistTensor> {
  using T = DistTensor;

  static void check_together(std::string_view op, const T& a, const T& b);
  /// A tensor that every rank has, as an operand beside `leader`.
  static T beside(std::string_view op, const T& leader, const DenseTensor& whole);

  static T elementwise(const ElementSpec& spec, std::span<const Operand<T>> operands, const T* out);
  static T reduce(std::string_view op, const T& x, ReduceOp how, const Dims& dims);
  static T find_best(std::string_view op, const T& x, ReduceOp how, std::optional<int> dim);
  static T matmul(std::string_view op, const T& a, const T& b, const Dims& shape);

  static T settled(std::string_view op, const T& x);
  static T placed_like(std::string_view op, const T& x, const T& value);
  static T positions(const T& x, int dim);
  static void check_classes(std::string_view op, const T& classes, std::int64_t count,
                            std::int64_t ignored);
  static T as_grad(std::string_view op, const T& x, const T& value, bool is_new);
};

}  // namespace stridemesh
