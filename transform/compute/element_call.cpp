#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include <boost/container/static_vector.hpp>

#include <stridemesh/transform/compute/element_call.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

/// Bool, integer, float and complex, in this order.
int category_of(DType dtype) {
  if (is_complex(dtype)) return 3;
  return is_floating_point(dtype) ? 2 : static_cast<int>(is_integer(dtype));
}

DType default_dtype_for(const Scalar& number) {
  constexpr std::array kByCategory{DType::bool_, DType::int64, DType::float32, DType::complex64};
  return kByCategory[category_of(number.dtype())];
}

/// An operand of lower priority counts only if it is of a higher category.
DType outranking(DType strong, DType weak) {
  if (category_of(weak) <= category_of(strong)) return strong;
  if (!is_floating_point(strong)) return weak;
  return strong == DType::float64 ? DType::complex128 : DType::complex64;
}

bool wraps_exactly(ElementOp op) {
  return op == ElementOp::add || op == ElementOp::sub || op == ElementOp::mul ||
         (op >= ElementOp::bitwise_and && op <= ElementOp::bitwise_xor);
}

}  // namespace

DType promoted_dtype(std::string_view op, std::span<const OperandInfo* const> operands) {
  std::array<std::optional<DType>, 3> by_priority;  // Numbers, 0-d tensors, other tensors.
  for (const OperandInfo* operand : operands) {
    const bool is_number = operand->shape == nullptr;
    const DType own = is_number ? default_dtype_for(operand->number) : operand->dtype;
    if (kind_of(own) == 0) {
      fail<TypeError>(op, "there is no arithmetic on ", own, "; cast it with to() first");
    }
    std::optional<DType>& joint = by_priority[is_number ? 0 : 2 - operand->shape->empty()];
    joint = joint ? promote_types(*joint, own) : own;
  }
  DType result = DType::bool_;
  for (const std::optional<DType>& joint : by_priority) {
    if (joint) result = outranking(*joint, result);
  }
  return result;
}

bool broadcast_with(Dims& shape, const Dims& other) {
  if (other.size() > shape.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  const int added = shape.ndim() - other.ndim();
  for (int d = 0; d < other.ndim(); ++d) {
    std::int64_t& size = shape[added + d];
    if (size != 1 && other[d] != 1 && size != other[d]) return false;
    if (size == 1) size = other[d];
  }
  return true;
}

void ElementCall::resolve(DeviceType device) {
  for (const OperandInfo* operand : operands_) {
    if (operand->shape == nullptr || broadcast_with(shape_, *operand->shape)) continue;
    std::vector<Dims> shapes;
    for (const OperandInfo* each : operands_) {
      if (each->shape != nullptr) shapes.push_back(*each->shape);
    }
    fail<ValueError>(spec_.name, "the shapes ", join(shapes, " and "), " do not broadcast");
  }
  computed_in_ = choose_dtype();
  result_ = result_of(spec_.op, computed_in_);
  // A 0-d operand, such as a loss scale, keeps its value as a number does.
  const auto would_round = [&](const OperandInfo* operand) {
    return operand->shape != nullptr && operand->shape->empty() && operand->dtype != result_;
  };
  if (accumulator_of(result_) != result_ &&
      std::any_of(operands_.begin(), operands_.end(), would_round)) {
    computed_in_ = accumulator_of(result_);
  }
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    if (operands_[i]->shape == nullptr) numbers_.push_back(number_for_kernel(i));
  }
  kernel_ = &find_kernel(info_of(spec_.op).name, device, computed_in_);
}

DType ElementCall::choose_dtype() const {
  if (spec_.on_truth) return DType::bool_;
  std::span<const OperandInfo* const> values(operands_.data(), operands_.size());
  if (spec_.op == ElementOp::where) {
    if (values[0]->dtype != DType::bool_) {
      fail<TypeError>(spec_.name, "the condition must be bool, not ", values[0]->dtype);
    }
    values = values.subspan(1);
  }
  const DType promoted = promoted_dtype(spec_.name, values);
  const Kinds kinds = info_of(spec_.op).kinds;
  if (kinds == kInexact && (kind_of(promoted) & kInexact) == 0) return DType::float32;
  if ((kinds & kind_of(promoted)) == 0) {
    std::vector<DType> dtypes;
    for (const OperandInfo* operand : values) dtypes.push_back(operand->dtype);
    fail<TypeError>(spec_.name, "there is no kernel for ", join(dtypes, " and "));
  }
  // A number that wrapped would compare wrongly.
  const auto would_wrap = [&](const OperandInfo* operand) {
    return operand->shape == nullptr &&
           operand->number.to(promoted).to<double>() != operand->number.to<double>();
  };
  const bool widens = is_comparison(spec_.op) && is_integer(promoted) &&
                      std::any_of(values.begin(), values.end(), would_wrap);
  return widens ? DType::int64 : promoted;
}

DType ElementCall::dtype_of_input(std::size_t input) const {
  return spec_.op == ElementOp::where && input == 0 ? DType::bool_ : computed_in_;
}

Scalar ElementCall::number_for_kernel(std::size_t input) const {
  const Scalar& number = operands_[input]->number;
  const DType dtype = dtype_of_input(input);
  if (!is_integer(dtype)) {
    // A tensor that was filled with 0.1 equals 0.1.
    return (is_comparison(spec_.op) ? number.to(dtype) : number).to(accumulator_of(dtype));
  }
  if (wraps_exactly(spec_.op)) return number.to(dtype);
  const bool divides = spec_.op == ElementOp::floor_divide || spec_.op == ElementOp::remainder;
  if (input == 1 && divides && number.to<double>() == 0) {
    fail<ValueError>(spec_.name, "cannot divide ", dtype, " by 0");
  }
  if (input == 1 && spec_.op == ElementOp::pow && number.to<double>() < 0) {
    fail<ValueError>(spec_.name, "cannot raise ", dtype, " to the negative power ", number);
  }
  return checked_cast(spec_.name, number, dtype);
}

void ElementCall::set_output(const Dims& shape, DType dtype) {
  Dims joint = shape;
  if (!broadcast_with(joint, shape_) || joint != shape) {
    fail<ValueError>(spec_.name, "a result of shape ", shape_, " does not fit the output's shape ",
                     shape);
  }
  if (category_of(this->dtype()) > category_of(dtype)) {
    fail<TypeError>(spec_.name, "a result of ", this->dtype(), " does not fit an output of ",
                    dtype);
  }
  shape_ = shape;
}

bool ElementCall::commutes_with(ReduceOp reduce) const {
  const auto is_cast = [&](const OperandInfo* operand) {
    return operand->shape != nullptr && operand->dtype != computed_in_;
  };
  if (std::any_of(operands_.begin(), operands_.end(), is_cast)) return false;
  // An infinite factor would turn an addend of 0 into NaN.
  const auto scales = [&](bool divides) {
    if (numbers_.empty() || is_complex(computed_in_)) return false;
    const auto factor = numbers_[0].to<double>();
    return std::isfinite(factor) && factor != 0 && (!divides || operands_[1]->shape == nullptr);
  };
  // float16 addends that cancel could each overflow.
  const bool is_sum = reduce == ReduceOp::sum;
  const bool may_grow = is_sum && computed_in_ != DType::float16;
  switch (spec_.op) {
    case ElementOp::add:
    case ElementOp::sub:
      return may_grow && numbers_.empty();
    case ElementOp::neg:
      return is_sum;
    case ElementOp::mul:
    case ElementOp::div:
      return may_grow && scales(spec_.op == ElementOp::div);
    case ElementOp::maximum:
      return reduce == ReduceOp::max;
    case ElementOp::minimum:
      return reduce == ReduceOp::min;
    default:
      return false;
  }
}

void ElementCall::run(const DenseTensor& out, std::span<const DenseTensor* const> inputs) const {
  if (out.numel() == 0) return;
  boost::container::static_vector<DenseTensor, kMaxElementInputs + 1> tensors;
  const DType written = result_of(spec_.op, computed_in_);
  const bool writes_back = out.dtype() != written;
  tensors.push_back(writes_back ? prepare_data(out, {.access = Access::out, .dtype = written})
                                : out);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const DType wanted = dtype_of_input(i);
    if (inputs[i] == nullptr) {
      tensors.emplace_back(Storage(), wanted, out.shape(), Dims::filled(out.ndim(), 0));
      continue;
    }
    DenseTensor& input = tensors.emplace_back(*inputs[i]);
    if (input.dtype() != wanted || input.device() != out.device()) {
      input = prepare_data(input, {.dtype = wanted, .device = out.device()});
    }
    if (input.shape() != out.shape()) input = expand(input, out.shape());
    if (may_share_memory(tensors[0], input) && !same_elements(tensors[0], input)) {
      input = snapshot(input);
    }
  }
  kernel_->function({tensors.data(), tensors.size()}, {numbers_.data(), numbers_.size()});
  if (writes_back) write_back(out, tensors[0]);
}

}  // namespace stridemesh::detail
