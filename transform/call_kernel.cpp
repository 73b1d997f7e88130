// A registered kernel is an op whose parameters are the tensors that it reads and its attributes.

#include <algorithm>

#include <stridemesh/dense/in_flight.h>
#include <stridemesh/transform/call_kernel.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh::detail {
namespace {

struct KernelCall {
  const Kernel& kernel;
  std::vector<const AnyTensor*> given;  // Null for a new output.
  const AnyTensor& first;
  std::span<const Scalar> attributes;
  TransformFlag flag;

  DType dtype(std::size_t i) const {
    return given[i] != nullptr ? given[i]->dtype() : kernel.args[i].dtype.value_or(first.dtype());
  }

  OpRule rule() const {
    std::vector<Access> accesses;
    std::vector<RuleOperand> operands;
    std::vector<std::size_t> params;
    for (std::size_t i = 0; i < given.size(); ++i) {
      accesses.push_back(kernel.args[i].access);
      operands.push_back({i, accesses[i], given[i] != nullptr ? &given[i]->shape() : nullptr});
      params.push_back(i);
    }
    BoundRule bound;
    if (!kernel.rule.dims.empty()) {
      bound = bind_rule(kernel.op, kernel.rule, accesses, operands, {});
    } else if (first.is_distributed() || std::ranges::count(given, nullptr) > 0) {
      fail<ValueError>(kernel.op, "the kernel has no dim rule, so only call_kernel() on ",
                       "DenseTensor can run it");
    } else {
      for (const AnyTensor* x : given) bound.shapes.push_back(x->shape());
      bound.labels.resize(given.size());
    }
    check(bound);
    OpRule result = rule_from(bound, operands, params, [&](std::size_t i) {
      return flag.dtype ? kernel.args[i].dtype.value_or(dtype(i)) : dtype(i);
    });
    result.reduce = kernel.rule.reduce.value_or(ReduceOp::sum);
    result.takes_any_device = true;
    return result;
  }

  /// On shards the kernel's check sees the global shapes and no data, so that all ranks throw or
  /// none does.
  void check(const BoundRule& bound) const {
    std::vector<DenseTensor> seen;
    for (std::size_t i = 0; i < given.size(); ++i) {
      const Device wanted = kernel.args[i].device.value_or(first.device());
      const bool is_dense = given[i] != nullptr && !first.is_distributed();
      seen.push_back(is_dense ? given[i]->as<DenseTensor>()
                              : DenseTensor({}, dtype(i), bound.shapes[i],
                                            Geometry::dense(bound.shapes[i]).strides));
      if (flag.device || (is_dense ? !seen[i].has_storage() || seen[i].device() == wanted
                                   : first.device().type == wanted.type)) {
        continue;
      }
      fail<ValueError>(kernel.op, "tensor ", i, " is on ", given[i]->device(), ", not on ", wanted,
                       ", and the device transform is switched off");
    }
    if (kernel.check) kernel.check(seen, attributes);
  }

  void run(const KernelArgs& local) const {
    std::vector<DenseTensor> tensors;
    std::vector<ArgNeeds> needs = kernel.args;
    auto input = local.inputs.begin();
    auto output = local.outputs.begin();
    for (ArgNeeds& own : needs) {
      tensors.push_back(own.access == Access::in ? **input : **output++);
      if (own.access != Access::out) ++input;
      own.device = own.device.value_or(tensors.front().device());
    }
    const std::vector<DenseTensor> prepared = prepare_data(tensors, needs, flag);
    begin_reads(prepared);
    kernel.function(prepared, attributes);
    for (std::size_t i = 0; i < needs.size(); ++i) {
      if (needs[i].access != Access::in) write_back(tensors[i], prepared[i]);
    }
  }
};

}  // namespace

OpResults call_registered(std::string_view op, const std::vector<AnyTensor>& tensors,
                          bool with_outputs, std::span<const Scalar> attributes,
                          TransformFlag flag) {
  if (tensors.empty()) fail<ValueError>(op, "a kernel takes at least one tensor");
  const AnyTensor& first = tensors.front();
  KernelCall call{find_kernel(op, first.device().type, first.dtype()), {}, first, attributes, flag};
  const std::vector<ArgNeeds>& args = call.kernel.args;
  const std::size_t taken =
      args.size() - (with_outputs ? 0 : std::ranges::count(args, Access::out, &ArgNeeds::access));
  if (taken != tensors.size()) {
    fail<ValueError>(op, "the kernel ", with_outputs ? "takes " : "reads ", taken, " tensors, not ",
                     tensors.size());
  }
  OpDef definition{
      .name = call.kernel.op,
      .params = {},
      .rule = [&](const OpArgs& /*args*/) { return call.rule(); },
      .kernels = {{[&](const KernelArgs& local) { call.run(local); }, {}, {}, std::nullopt}}};
  std::vector<OpArg> values;
  std::vector<AnyTensor> outputs;
  auto next = tensors.begin();
  for (const ArgNeeds& needs : args) {
    call.given.push_back(with_outputs || needs.access != Access::out ? &*next++ : nullptr);
    if (needs.access != Access::out) {
      definition.params.push_back({concat("tensor ", values.size()), {}, {}, needs.access});
      values.push_back(OpArg::borrow(*call.given.back()));
    } else if (with_outputs) {
      outputs.push_back(AnyTensor::borrow(*call.given.back()));
    }
  }
  for (const Scalar& attribute : attributes) {
    definition.params.push_back({"an attribute", ArgType::number});
    values.emplace_back(attribute);
  }
  return dispatch({definition, op, values, outputs});
}

}  // namespace stridemesh::detail
