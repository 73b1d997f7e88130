#pragma once

// Runs a registered kernel on DenseTensor. docs/extending.md shows how.

#include <span>
#include <string_view>
#include <vector>

#include <stridemesh/kernels/dim_rule.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {

/// Finds the kernel for the first tensor's device and dtype, prepares every argument on that
/// device, runs it and writes the outputs back.
void call_kernel(std::string_view op, const std::vector<DenseTensor>& tensors,
                 const std::vector<Scalar>& attributes = {}, TransformFlag flag = {});

/// call_kernel() for a kernel with a DimRule, given only the arguments that it reads, of which the
/// first chooses the kernel. Returns those that it writes. A new one has the dtype that the kernel
/// needs, or else the first input's.
std::vector<DenseTensor> call_op(std::string_view op, const std::vector<DenseTensor>& inputs,
                                 const std::vector<Scalar>& attributes = {});

namespace detail {

/// call_kernel() without the checks of its arguments.
void run_kernel(const Kernel& kernel, std::span<const DenseTensor> tensors,
                std::span<const Scalar> attributes, TransformFlag flag);

template <class T>
const Kernel& kernel_for(std::string_view op, const std::vector<T>& tensors) {
  if (tensors.empty()) fail<ValueError>(op, "a kernel takes at least one tensor");
  return find_kernel(op, tensors.front().device().type, tensors.front().dtype());
}

/// One entry for each of the kernel's arguments: the next of `tensors`, or null for an output if
/// those are not given.
template <class T>
std::vector<const T*> arguments_of(const Kernel& kernel, const std::vector<T>& tensors,
                                   bool with_outputs) {
  std::vector<const T*> arguments;
  std::size_t taken = 0;
  for (const ArgNeeds& needs : kernel.args) {
    const bool is_given = with_outputs || needs.access != Access::out;
    arguments.push_back(is_given && taken < tensors.size() ? &tensors[taken] : nullptr);
    taken += is_given ? 1 : 0;
  }
  if (taken != tensors.size()) {
    fail<ValueError>(kernel.op, "the kernel ", with_outputs ? "takes " : "reads ", taken,
                     " tensors, not ", tensors.size());
  }
  return arguments;
}

template <class T>
BoundRule bind_rule(const Kernel& kernel, const std::vector<const T*>& arguments) {
  std::vector<const Dims*> shapes;
  shapes.reserve(arguments.size());
  for (const T* x : arguments) shapes.push_back(x != nullptr ? &x->shape() : nullptr);
  return bind_rule(kernel, std::span<const Dims* const>(shapes));
}

}  // namespace detail
}  // namespace stridemesh
