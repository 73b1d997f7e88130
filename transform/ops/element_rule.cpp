#include <algorithm>
#include <array>
#include <cmath>

#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/element_rule.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

/// A tensor or a number.
struct Operand {
  DType dtype;
  const Dims* shape;
  const Scalar* number;
};

/// Bool, integer, float and complex, in this order.
int category_of(DType dtype) {
  if (is_complex(dtype)) return 3;
  return is_floating_point(dtype) ? 2 : static_cast<int>(is_integer(dtype));
}

/// An operand of lower priority counts only if it is of a higher category.
DType outranking(DType strong, DType weak) {
  if (category_of(weak) <= category_of(strong)) return strong;
  if (!is_floating_point(strong)) return weak;
  return strong == DType::float64 ? DType::complex128 : DType::complex64;
}

/// The dtype that PyTorch gives these operands. A number counts only by its kind, and so does a 0-d
/// tensor beside one with dims.
DType promoted_dtype(std::string_view op, std::span<const Operand> operands) {
  bool are_alike = true;
  for (const Operand& own : operands) {
    are_alike &= own.number == nullptr && own.dtype == operands[0].dtype;
  }
  if (are_alike && !operands.empty() && kind_of(operands[0].dtype) != 0) return operands[0].dtype;

  constexpr std::array kByCategory{DType::bool_, DType::int64, DType::float32, DType::complex64};
  // Of numbers, 0-d tensors and other tensors. Bool yields to every dtype.
  std::array by_priority{DType::bool_, DType::bool_, DType::bool_};
  for (const auto& [dtype, shape, number] : operands) {
    const DType own = number != nullptr ? kByCategory[category_of(dtype)] : dtype;
    if (kind_of(own) == 0) {
      fail<TypeError>(op, "there is no arithmetic on ", own, "; cast it with to() first");
    }
    DType& joint = by_priority[number != nullptr ? 0 : 2 - shape->empty()];
    joint = joint == DType::bool_ || joint == own ? own : promote_types(joint, own);
  }
  return outranking(by_priority[2], outranking(by_priority[1], by_priority[0]));
}

DType computing_dtype(std::string_view name, ElementOp op, std::span<const Operand> values) {
  if (op == ElementOp::where) {
    if (values[0].dtype != DType::bool_) {
      fail<TypeError>(name, "the condition must be bool, not ", values[0].dtype);
    }
    values = values.subspan(1);
  }
  const DType promoted = promoted_dtype(name, values);
  const Kinds kinds = info_of(op).kinds;
  if (kinds == kInexact && (kind_of(promoted) & kInexact) == 0) return DType::float32;
  if ((kinds & kind_of(promoted)) == 0) {
    std::vector<DType> dtypes;
    for (const Operand& operand : values) dtypes.push_back(operand.dtype);
    fail<TypeError>(name, "there is no kernel for ", join(dtypes, " and "));
  }
  // A number that wrapped would compare wrongly.
  const auto would_wrap = [&](const Operand& operand) {
    return operand.number != nullptr &&
           operand.number->to(promoted).to<double>() != operand.number->to<double>();
  };
  const bool widens =
      is_comparison(op) && is_integer(promoted) && std::ranges::any_of(values, would_wrap);
  return widens ? DType::int64 : promoted;
}

DType dtype_of_input(ElementOp op, std::size_t input, const OpRule& rule) {
  return op == ElementOp::where && input == 0 ? DType::bool_ : rule.compute_dtype;
}

Scalar number_for_kernel(std::string_view name, ElementOp op, std::size_t input,
                         const Scalar& number, DType dtype) {
  if (!is_integer(dtype)) {
    // A tensor that was filled with 0.1 equals 0.1.
    return (is_comparison(op) ? number.to(dtype) : number).to(accumulator_of(dtype));
  }
  const bool wraps_exactly = op == ElementOp::add || op == ElementOp::sub || op == ElementOp::mul ||
                             (op >= ElementOp::bitwise_and && op <= ElementOp::bitwise_xor);
  if (wraps_exactly) return number.to(dtype);
  const bool divides = op == ElementOp::floor_divide || op == ElementOp::remainder;
  if (input == 1 && divides && number.to<double>() == 0) {
    fail<ValueError>(name, "cannot divide ", dtype, " by 0");
  }
  if (input == 1 && op == ElementOp::pow && number.to<double>() < 0) {
    fail<ValueError>(name, "cannot raise ", dtype, " to the negative power ", number);
  }
  return checked_cast(name, number, dtype);
}

/// The operands then broadcast to the output.
void fit_to_output(std::string_view name, OpOutput& result, const AnyTensor& out) {
  if (!broadcasts_to(result.shape, out.shape())) {
    fail<ValueError>(name, "a result of shape ", result.shape, " does not fit the output's shape ",
                     out.shape());
  }
  if (category_of(result.dtype) > category_of(out.dtype())) {
    fail<TypeError>(name, "a result of ", result.dtype, " does not fit an output of ", out.dtype());
  }
  result.shape = out.shape();
}

}  // namespace

OpRule element_rule(const OpArgs& args, ElementOp op, bool on_truth) {
  std::array<Operand, 3> room{};
  std::size_t count = 0;
  for (const OpArg& arg : args.values) {
    if (const auto* x = arg.get_if<AnyTensor>()) room[count++] = {x->dtype(), &x->shape(), nullptr};
    if (const auto* x = arg.get_if<Scalar>()) room[count++] = {x->dtype(), nullptr, x};
  }
  const std::span<const Operand> operands(room.data(), count);

  OpRule rule;
  rule.outputs.resize(1, boost::container::default_init);
  OpOutput& result = rule.outputs.front();
  for (const Operand& operand : operands) {
    if (operand.shape == nullptr || broadcast_with(result.shape, *operand.shape)) continue;
    std::vector<Dims> shapes;
    args.for_each_tensor([&](std::size_t, const AnyTensor& x) { shapes.push_back(x.shape()); });
    fail<ValueError>(args.name, "the shapes ", join(shapes, " and "), " do not broadcast");
  }
  rule.compute_dtype = on_truth ? DType::bool_ : computing_dtype(args.name, op, operands);
  result.dtype = result_of(op, rule.compute_dtype);
  // A 0-d operand, such as a loss scale, keeps its value as a number does.
  const auto would_round = [&](const Operand& operand) {
    return operand.shape != nullptr && operand.shape->empty() && operand.dtype != result.dtype;
  };
  if (accumulator_of(result.dtype) != result.dtype && std::ranges::any_of(operands, would_round)) {
    rule.compute_dtype = accumulator_of(result.dtype);
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (operands[i].number == nullptr) continue;
    rule.attributes.push_back(
        number_for_kernel(args.name, op, i, *operands[i].number, dtype_of_input(op, i, rule)));
  }
  static constinit std::array<KernelCache, kElementOps.size()> kernels;
  rule.device_kernel = &kernels[static_cast<int>(op)].find(
      info_of(op).name, leader_of(args).device().type, rule.compute_dtype);
  if (!args.outputs.empty()) fit_to_output(args.name, result, args.outputs.front());
  return rule;
}

DType common_dtype(const OpArgs& args) {
  std::vector<Operand> operands;
  for (std::size_t place = 0; place < args.values.size(); ++place) {
    if (args.op.params[place].type > ArgType::operand) continue;
    const OpArg& arg = args[place];
    if (const auto* x = arg.get_if<AnyTensor>())
      operands.push_back({x->dtype(), &x->shape(), nullptr});
    if (const auto* x = arg.get_if<Scalar>()) operands.push_back({x->dtype(), nullptr, x});
  }
  return promoted_dtype(args.name, operands);
}

bool element_commutes(ElementOp op, const OpArgs& args, const OpRule& rule, ReduceOp reduce) {
  const DType dtype = rule.compute_dtype;
  bool casts = false;
  args.for_each_tensor([&](std::size_t, const AnyTensor& x) { casts |= x.dtype() != dtype; });
  if (casts) return false;
  // An infinite factor would turn a partial value of 0 into NaN.
  const auto scales = [&] {
    if (rule.attributes.empty() || is_complex(dtype)) return false;
    const auto factor = rule.attributes[0].to<double>();
    return std::isfinite(factor) && factor != 0;
  };
  // float16 partial values that cancel could each overflow.
  const bool may_grow = reduce == ReduceOp::sum && dtype != DType::float16;
  switch (op) {
    case ElementOp::add:
    case ElementOp::sub:
      return may_grow && rule.attributes.empty();
    case ElementOp::neg:
      return reduce == ReduceOp::sum;
    case ElementOp::mul:
      return may_grow && scales();
    case ElementOp::div:
      return may_grow && scales() && args[1].get_if<Scalar>() != nullptr;
    case ElementOp::maximum:
      return reduce == ReduceOp::max;
    case ElementOp::minimum:
      return reduce == ReduceOp::min;
    default:
      return false;
  }
}

void run_element_kernel(ElementOp op, const KernelArgs& local) {
  const DenseTensor& out = local.output();
  const OpRule& rule = local.rule;
  if (out.numel() == 0) return;
  boost::container::static_vector<DenseTensor, 4> tensors;
  const DType written = result_of(op, rule.compute_dtype);
  const bool writes_back = out.dtype() != written;
  writes_back ? tensors.push_back(prepare_data(out, {.access = Access::out, .dtype = written}))
              : tensors.push_back(out);
  auto next = local.inputs.begin();
  for (const OpArg& arg : local.args.values) {
    const DType wanted = dtype_of_input(op, tensors.size() - 1, rule);
    if (arg.get_if<Scalar>() != nullptr) {
      tensors.emplace_back(Storage(), wanted, out.shape(), Dims::filled(out.ndim(), 0));
    }
    if (arg.get_if<AnyTensor>() == nullptr) continue;
    const DenseTensor& given = **next++;
    DenseTensor& input = tensors.emplace_back(given);
    if (input.dtype() != wanted || input.device() != out.device()) {
      input = prepare_data(input, {.dtype = wanted, .device = out.device()});
    }
    if (input.shape() != out.shape()) input = expand(input, out.shape());
    if (&given != &out && may_share_memory(tensors[0], input) &&
        !same_elements(tensors[0], input)) {
      input = snapshot(input);
    }
  }
  rule.device_kernel->function({tensors.data(), tensors.size()},
                               {rule.attributes.data(), rule.attributes.size()});
  if (writes_back) write_back(out, tensors[0]);
}

}  // namespace stridemesh::detail
