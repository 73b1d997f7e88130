#include <algorithm>

#include <stridemesh/dense/in_flight.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/transform/autograd/graph.h>
#include <stridemesh/transform/dispatch.h>
#include <stridemesh/transform/prepare_data.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh {
namespace {

using detail::fail;

/// As in PyTorch, a 0-d tensor on the host may stand beside tensors on any device.
int precedence(const AnyTensor& x) {
  if (x.is_distributed()) return kMaxDims + 1;
  return x.ndim() == 0 && x.device().is_cpu() ? -1 : x.ndim();
}

DType first_dtype(const OpArgs& args) {
  std::optional<DType> dtype;
  args.for_each_tensor([&](std::size_t, const AnyTensor& x) { dtype = dtype.value_or(x.dtype()); });
  return dtype.value_or(DType::float32);
}

/// A kernel that is written for certain dtypes reads all the tensors of a list alike.
void check_lists(const OpArgs& args) {
  for (std::size_t place = 0; place < args.values.size(); ++place) {
    const auto* list = args[place].get_if<std::vector<AnyTensor>>();
    for (std::size_t i = 1; list != nullptr && i < list->size(); ++i) {
      if ((*list)[i].dtype() == list->front().dtype()) continue;
      fail<TypeError>(args.name, "item ", i, " of `", args.op.params[place].name, "` is ",
                      (*list)[i].dtype(), ", but item 0 is ", list->front().dtype(),
                      "; cast it with to() first");
    }
  }
}

const OpKernel* choose_kernel(const OpArgs& args, const AnyTensor& leader) {
  for (const OpKernel& kernel : args.op.kernels) {
    if (kernel.device && *kernel.device != leader.device().type) continue;
    if (kernel.dtypes.empty() || std::ranges::count(kernel.dtypes, first_dtype(args)) > 0) {
      return &kernel;
    }
  }
  if (args.op.composite) return nullptr;
  fail<TypeError>(args.name, "there is no ", leader.device().type, " kernel for ",
                  first_dtype(args));
}

/// Whether the kernel could run only after a gather.
bool needs_gather(const OpArgs& args, const OpRule& rule) {
  bool found = false;
  auto labels = rule.labels.begin();
  args.for_each_tensor([&](std::size_t, const AnyTensor& x) {
    for (int d = 0; d < x.ndim() && labels != rule.labels.end(); ++d) {
      found |=
          (detail::label_bits({(*labels)[d]}) & rule.unsharded) != 0 && x.type().is_sharded(x, d);
    }
    if (labels != rule.labels.end()) ++labels;
  });
  return found;
}

void check_output_count(const OpArgs& args, std::size_t count) {
  if (args.outputs.size() == count) return;
  fail<ValueError>(args.name, "the op has ", count, " new outputs, not ", args.outputs.size());
}

void check_output_shape(const OpArgs& args, const AnyTensor& given, const Dims& shape) {
  if (given.shape() == shape) return;
  fail<ValueError>(args.name, "a result of shape ", shape, " does not fit the output's shape ",
                   given.shape());
}

/// A composite's steps may save an input for their gradients, which an output then overwrites.
std::vector<OpArg> apart_from_outputs(const OpArgs& args) {
  std::vector<OpArg> values(args.values.begin(), args.values.end());
  bool records = false;
  args.for_each_tensor([&](std::size_t, const AnyTensor& x) { records |= x.requires_grad(); });
  for (std::size_t place = 0; records && is_grad_enabled() && place < values.size(); ++place) {
    if (args.op.params[place].access != Access::in) continue;
    values[place].for_each_tensor([&](AnyTensor& x) {
      const auto overwrites = [&](const AnyTensor& out) {
        return out.type().storage_id(out) == x.type().storage_id(x);
      };
      if (std::ranges::any_of(args.outputs, overwrites)) x = clone(x);
    });
  }
  return values;
}

OpResults run_composite(const OpArgs& args) {
  if (args.outputs.empty()) return args.op.composite(args);
  OpResults results = args.op.composite({args.op, args.name, apart_from_outputs(args)});
  const std::size_t written =
      args.op.params.size() - std::ranges::count(args.op.params, Access::in, &OpParam::access);
  check_output_count(args, results.size() - written);
  for (std::size_t i = 0; i < args.outputs.size(); ++i) {
    AnyTensor& result = results[written + i];
    check_output_shape(args, args.outputs[i], result.shape());
    const detail::Kinds held = detail::kind_of(args.outputs[i].dtype());
    if (args.op.traits.is_elementwise && held != 0 && detail::kind_of(result.dtype()) > held) {
      fail<TypeError>(args.name, "a result of ", result.dtype(), " does not fit an output of ",
                      args.outputs[i].dtype());
    }
    result = copy_(args.outputs[i], result);
  }
  return results;
}

OpResults run_unrecorded(const OpArgs& args) {
  const OpDef& op = args.op;
  if (op.kernels.empty()) return run_composite(args);
  const AnyTensor& leader = detail::leader_of(args);
  const OpKernel* kernel = choose_kernel(args, leader);
  const OpRule rule = op.rule(args);
  if (!args.outputs.empty()) {
    check_output_count(args,
                       std::ranges::count_if(rule.outputs, [](auto& own) { return !own.param; }));
    for (std::size_t i = 0; i < rule.outputs.size(); ++i) {
      check_output_shape(args, *detail::given_output(args, rule, i), rule.outputs[i].shape);
    }
  }
  if (op.composite && (kernel == nullptr || needs_gather(args, rule))) return run_composite(args);
  if (!kernel->dtypes.empty() && !(kernel->needs && kernel->needs->dtype)) check_lists(args);
  const detail::TraceScope span(args.name);
  return leader.type().run(args, leader, rule, *kernel);
}

/// A user's op may have kernels for any dtype.
void check_opaque_operands(const OpArgs& args) {
  if (args.op.traits.only_moves_data) return;
  const auto check = [&](std::size_t, const AnyTensor& x) {
    if (detail::is_opaque(x.dtype()) && detail::is_builtin(args.op)) {
      detail::refuse_opaque(args.name, x.dtype());
    }
  };
  args.for_each_tensor(check);
  for (const AnyTensor& out : args.outputs) check(0, out);
}

bool has_type(const OpArg& arg, ArgType type) {
  const auto* number = arg.get_if<Scalar>();
  const bool is_integral =
      number && (is_integer(number->dtype()) || number->dtype() == DType::bool_);
  switch (type) {
    case ArgType::tensor:
    case ArgType::ids:
      return arg.get_if<AnyTensor>() != nullptr;
    case ArgType::operand:
      return number != nullptr || arg.get_if<AnyTensor>() != nullptr;
    case ArgType::tensors:
      return arg.get_if<std::vector<AnyTensor>>() != nullptr;
    case ArgType::indices:
      return arg.get_if<AdvancedIndices<AnyTensor>>() != nullptr;
    case ArgType::number:
      return number != nullptr;
    case ArgType::real:
      return number != nullptr && !is_complex(number->dtype());
    case ArgType::dims:
      return is_integral || arg.get_if<Dims>() != nullptr;
    case ArgType::object:
      return true;
    case ArgType::text:
      return std::any_cast<std::string>(arg.get_if<std::any>()) != nullptr;
    default:
      return is_integral;
  }
}

/// Broadcasts the leading dims of the inputs that have some against each other.
void expand_leading_dims(std::vector<DenseTensor>& inputs, std::span<const int> leading_dims,
                         std::span<const ArgNeeds> needs) {
  const auto part = [](const Dims& shape, int begin, int end) {
    return Dims(std::span(shape.data() + begin, shape.data() + end));
  };
  Dims joint;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (leading_dims[i] >= 0) {
      detail::broadcast_with(joint, part(inputs[i].shape(), 0, leading_dims[i]));
    }
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (leading_dims[i] < 0 || needs[i].access != Access::in) continue;
    Dims shape = joint;
    for (const std::int64_t size : part(inputs[i].shape(), leading_dims[i], inputs[i].ndim())) {
      shape.push_back(size);
    }
    if (shape != inputs[i].shape()) inputs[i] = expand(inputs[i], shape);
  }
}

}  // namespace

const AnyTensor& detail::leader_of(const OpArgs& args) {
  if (!args.outputs.empty() && std::ranges::all_of(args.outputs, &AnyTensor::is_distributed)) {
    return args.outputs.front();
  }
  const AnyTensor* leader = args.values.empty() ? nullptr : args.values[0].get_if<AnyTensor>();
  if (leader != nullptr && leader->is_distributed() && args.outputs.empty()) return *leader;
  args.for_each_tensor([&](std::size_t, const AnyTensor& x) {
    if (leader == nullptr || precedence(x) > precedence(*leader)) leader = &x;
  });
  if (args.outputs.empty()) {
    if (leader == nullptr) fail<TypeError>(args.name, "at least one operand must be a tensor");
    return *leader;
  }
  if (leader != nullptr && leader->is_distributed()) {
    fail<TypeError>(args.name,
                    "the target is dense, but an operand is a DistTensor; gather() that first");
  }
  return args.outputs.front();
}

void detail::run_kernel(const OpKernel& kernel, const KernelArgs& args) {
  if (!kernel.needs) return kernel.function(args);

  const GradMode off(false);
  // A parameter that is written is in both lists, and is fitted once.
  std::vector<DenseTensor> given;
  std::vector<ArgNeeds> needs;
  std::vector<std::size_t> params;
  const auto add = [&](const DenseTensor& x, Access access) {
    given.push_back(x);
    ArgNeeds& own = needs.emplace_back(*kernel.needs);
    own.access = access;
    own.device = own.device.value_or(args.output().device());
    // Ids and masks are never cast to floats.
    if (!is_floating_point(x.dtype()) && !is_complex(x.dtype())) own.dtype.reset();
  };
  args.args.for_each_tensor([&](std::size_t place, const AnyTensor& /*x*/) {
    add(*args.inputs[params.size()], args.args.op.params[place].access);
    params.push_back(place);
  });
  if (!args.rule.leading_dims.empty()) expand_leading_dims(given, args.rule.leading_dims, needs);
  std::vector<std::size_t> written;
  for (std::size_t i = 0; i < args.outputs.size(); ++i) {
    const std::optional<std::size_t>& param = args.rule.outputs[i].param;
    written.push_back(param ? std::ranges::find(params, *param) - params.begin() : given.size());
    if (!param) add(args.output(i), Access::out);
  }

  const std::vector<DenseTensor> prepared = prepare_data(given, needs);
  std::vector<const DenseTensor*> inputs;
  std::vector<const DenseTensor*> outputs;
  for (std::size_t i = 0; i < params.size(); ++i) inputs.push_back(&prepared[i]);
  outputs.reserve(written.size());
  for (const std::size_t i : written) outputs.push_back(&prepared[i]);
  begin_reads(prepared);
  kernel.function({args.args, args.rule, inputs, outputs, args.offsets});
  for (const std::size_t i : written) write_back(given[i], prepared[i]);
}

void detail::pass_lod_on(const KernelArgs& args, std::size_t output, DenseTensor& result) {
  for (std::size_t i = 0; i < args.inputs.size(); ++i) {
    const DenseTensor& x = *args.inputs[i];
    if (x.lod() == nullptr || result.ndim() == 0 || x.shape()[0] != result.shape()[0]) continue;
    if (args.rule.labels.empty() ? x.ndim() == result.ndim()
                                 : args.rule.labels[i][0] == args.rule.outputs[output].labels[0]) {
      return DenseAccess::share_lod(result, x);
    }
  }
}

OpResults dispatch(const OpArgs& args) {
  OpResults results = detail::dispatch_borrowing(args);
  for (AnyTensor& x : results) x.own();
  return results;
}

OpResults detail::dispatch_borrowing(const OpArgs& args) {
  check_opaque_operands(args);
  // Without gradients of its own, a composite is recorded op by op.
  const bool is_transparent = args.op.gradients.empty() && args.op.composite;
  if (is_transparent && args.op.kernels.empty()) return run_composite(args);
  bool requires_grad = std::ranges::any_of(args.outputs, &AnyTensor::requires_grad);
  args.for_each_tensor(
      [&](std::size_t, const AnyTensor& x) { requires_grad |= x.requires_grad(); });
  if (!requires_grad || !is_grad_enabled()) return run_unrecorded(args);
  // A gradient that reads the result must not get it rounded to an output's dtype.
  if (args.op.traits.is_elementwise && args.values.size() == 1 && !args.outputs.empty() &&
      args.op.rule && args.op.rule(args).outputs[0].dtype != args.outputs[0].dtype()) {
    return {copy_(args.outputs[0], dispatch({args.op, args.name, args.values})[0])};
  }
  return is_transparent ? run_composite(args) : record_op(args, run_unrecorded);
}

OpResults detail::dispatch_checked(const OpDef& op, std::span<const OpArg> values,
                                   std::span<const AnyTensor> outputs) {
  if (values.size() > op.params.size()) {
    fail<TypeError>(op.name, "the op takes ", op.params.size(), " arguments, not ", values.size());
  }
  std::vector<OpArg> all;
  for (const OpParam& param : op.params) {
    const bool is_given = all.size() < values.size() && !values[all.size()].is_none();
    if (!is_given && !param.fallback) fail<TypeError>(op.name, "`", param.name, "` is missing");
    const OpArg& arg = all.emplace_back(is_given ? values[all.size()] : *param.fallback);
    if (is_given && !has_type(arg, param.type)) {
      fail<TypeError>(op.name, "`", param.name, "` is of the wrong type");
    }
  }
  return dispatch({op, op.name, all, outputs});
}

}  // namespace stridemesh
