#include <stridemesh/dense/in_flight.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/transform/call_kernel.h>

namespace stridemesh {

void detail::run_kernel(const Kernel& kernel, std::span<const DenseTensor> tensors,
                        std::span<const Scalar> attributes, TransformFlag flag) {
  const TraceScope span(kernel.op);
  const Device device = tensors.front().device();
  std::vector<ArgNeeds> needs = kernel.args;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    const Device wanted = needs[i].device.value_or(device);
    if (!flag.device && tensors[i].has_storage() && tensors[i].device() != wanted) {
      fail<ValueError>(kernel.op, "tensor ", i, " is on ", tensors[i].device(), ", not on ", wanted,
                       ", and the device transform is switched off");
    }
    needs[i].device = wanted;
  }
  const std::vector<DenseTensor> prepared = prepare_data(tensors, needs, flag);
  begin_reads(prepared);
  kernel.function(prepared, attributes);
  for (std::size_t i = 0; i < needs.size(); ++i) {
    if (needs[i].access != Access::in) write_back(tensors[i], prepared[i]);
  }
}

void call_kernel(std::string_view op, const std::vector<DenseTensor>& tensors,
                 const std::vector<Scalar>& attributes, TransformFlag flag) {
  const Kernel& kernel = detail::kernel_for(op, tensors);
  const std::vector<const DenseTensor*> arguments = detail::arguments_of(kernel, tensors, true);
  if (!kernel.rule.dims.empty()) detail::bind_rule(kernel, arguments);
  if (kernel.check) kernel.check(tensors, attributes);
  detail::run_kernel(kernel, tensors, attributes, flag);
}

std::vector<DenseTensor> call_op(std::string_view op, const std::vector<DenseTensor>& inputs,
                                 const std::vector<Scalar>& attributes) {
  const Kernel& kernel = detail::kernel_for(op, inputs);
  const std::vector<const DenseTensor*> arguments = detail::arguments_of(kernel, inputs, false);
  const detail::BoundRule rule = detail::bind_rule(kernel, arguments);
  std::vector<DenseTensor> tensors;
  std::vector<DenseTensor> written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ArgNeeds& needs = kernel.args[i];
    tensors.push_back(arguments[i] != nullptr
                          ? *arguments[i]
                          : empty(rule.shapes[i], needs.dtype.value_or(inputs.front().dtype()),
                                  inputs.front().device()));
    if (needs.access != Access::in) written.push_back(tensors.back());
  }
  if (kernel.check) kernel.check(tensors, attributes);
  detail::run_kernel(kernel, tensors, attributes, {});
  return written;
}

}  // namespace stridemesh
