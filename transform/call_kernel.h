#pragma once

/// @file
/// Runs a kernel of register_kernel(), on a DenseTensor or, by its DimRule, on a DistTensor.

#include <span>
#include <string_view>
#include <vector>

#include <stridemesh/transform/dispatch.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {
namespace detail {

/// `tensors` lack the kernel's outputs unless `with_outputs`.
OpResults call_registered(std::string_view op, const std::vector<AnyTensor>& tensors,
                          bool with_outputs, std::span<const Scalar> attributes,
                          TransformFlag flag);

}  // namespace detail

/// Runs the kernel `op` into given outputs.
/// @param tensors All the kernel's tensors. The first chooses it by its device and dtype.
/// @param attributes The numbers that the kernel gets.
/// @communicates Sharded tensors may have any layouts on one mesh. The outputs keep theirs, and the
///     inputs move to fit the first output.
/// @throws TypeError if there is no such kernel.
/// @throws ValueError if the number of tensors is wrong, or they are sharded and the kernel has no
///     DimRule.
template <TensorLike T = DenseTensor>
void call_kernel(std::string_view op, const std::vector<T>& tensors,
                 const std::vector<Scalar>& attributes = {}, TransformFlag flag = {}) {
  detail::call_registered(op, std::vector<AnyTensor>(tensors.begin(), tensors.end()), true,
                          attributes, flag);
}

/// call_kernel() for a kernel with a DimRule, given only the arguments that it reads. Returns those
/// that it writes. A new one has the dtype that the kernel needs, or else the first input's.
template <TensorLike T = DenseTensor>
std::vector<T> call_op(std::string_view op, const std::vector<T>& inputs,
                       const std::vector<Scalar>& attributes = {}) {
  return detail::typed_list<T>(detail::call_registered(
      op, std::vector<AnyTensor>(inputs.begin(), inputs.end()), false, attributes, {}));
}

}  // namespace stridemesh
