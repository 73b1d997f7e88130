// The elementwise ops as functions, methods and operators.

#include <array>

#include <stridemesh/dist/ops/compute.h>

#include "families.h"

namespace stridemesh::python {
namespace {

using detail::ElementOp;
using detail::ElementSpec;

template <class T>
T compute_elements(const ElementSpec& spec, const T* out,
                   std::initializer_list<const Operand*> inputs) {
  detail::PerInput<detail::Operand<T>> operands;
  bool has_tensor = false;
  for (const Operand* input : inputs) {
    input->visit<T>([&](const auto& value) { operands.emplace_back(value); });
    has_tensor = has_tensor || !input->number;
  }
  if (!has_tensor) fail<TypeError>(spec.name, "an operand must be a tensor, but all are numbers");
  return detail::ComputeOps<T>::elementwise(spec, {operands.data(), operands.size()}, out);
}

template <class T>
T compute_into(const ElementSpec& spec, const std::optional<T>& out,
               std::initializer_list<const Operand*> inputs) {
  return compute_elements(spec, out ? &*out : nullptr, inputs);
}

template <class T>
Operand operand_of(const T& x) {
  Operand operand;
  if constexpr (std::same_as<T, DistTensor>) {
    operand.dist = &x;
  } else {
    operand.dense = &x;
  }
  return operand;
}

struct Spelling {
  const char* name;
  const char* in_place;
  const char* symbol;  ///< The operator's name without its underscores, or null.
  ElementOp op;
  const char* doc;
  bool on_truth = false;

  ElementSpec spec() const { return {name, op, on_truth}; }
  ElementSpec spec_in_place() const { return {in_place, op, on_truth}; }
};

constexpr auto kUnary = std::to_array<Spelling>({
    {"neg", "neg_", "neg", ElementOp::neg, "-x"},
    {"abs", "abs_", "abs", ElementOp::abs, "The magnitude."},
    {"exp", "exp_", nullptr, ElementOp::exp, "e to the power x."},
    {"log", "log_", nullptr, ElementOp::log, "The natural logarithm."},
    {"sqrt", "sqrt_", nullptr, ElementOp::sqrt, "The square root."},
    {"rsqrt", "rsqrt_", nullptr, ElementOp::rsqrt, "1 / sqrt(x)"},
    {"tanh", "tanh_", nullptr, ElementOp::tanh, "The hyperbolic tangent."},
    {"sigmoid", "sigmoid_", nullptr, ElementOp::sigmoid, "1 / (1 + exp(-x))"},
    {"relu", "relu_", nullptr, ElementOp::relu, "maximum(x, 0)"},
    {"gelu", "gelu_", nullptr, ElementOp::gelu, "The exact GELU, with erf."},
    {"silu", "silu_", nullptr, ElementOp::silu, "x * sigmoid(x)"},
    {"bitwise_not", "bitwise_not_", "invert", ElementOp::bitwise_not, "~x"},
    {"logical_not", "logical_not_", nullptr, ElementOp::bitwise_not, "x == 0", true},
});

constexpr auto kBinary = std::to_array<Spelling>({
    {"add", "add_", "add", ElementOp::add, "x + other"},
    {"sub", "sub_", "sub", ElementOp::sub, "x - other"},
    {"mul", "mul_", "mul", ElementOp::mul, "x * other"},
    {"div", "div_", "truediv", ElementOp::div, "x / other. Integers give float32."},
    {"floor_divide", "floor_divide_", "floordiv", ElementOp::floor_divide, "x // other"},
    {"remainder", "remainder_", "mod", ElementOp::remainder, "x % other"},
    {"pow", "pow_", "pow", ElementOp::pow, "x ** other"},
    {"minimum", "minimum_", nullptr, ElementOp::minimum, "The smaller; it keeps NaN."},
    {"maximum", "maximum_", nullptr, ElementOp::maximum, "The larger; it keeps NaN."},
    {"eq", "eq_", "eq", ElementOp::eq, "x == other"},
    {"ne", "ne_", "ne", ElementOp::ne, "x != other"},
    {"lt", "lt_", "lt", ElementOp::lt, "x < other"},
    {"le", "le_", "le", ElementOp::le, "x <= other"},
    {"gt", "gt_", "gt", ElementOp::gt, "x > other"},
    {"ge", "ge_", "ge", ElementOp::ge, "x >= other"},
    {"bitwise_and", "bitwise_and_", "and", ElementOp::bitwise_and, "x & other"},
    {"bitwise_or", "bitwise_or_", "or", ElementOp::bitwise_or, "x | other"},
    {"bitwise_xor", "bitwise_xor_", "xor", ElementOp::bitwise_xor, "x ^ other"},
    {"logical_and", "logical_and_", nullptr, ElementOp::bitwise_and, "Both are not 0.", true},
    {"logical_or", "logical_or_", nullptr, ElementOp::bitwise_or, "Either is not 0.", true},
    {"logical_xor", "logical_xor_", nullptr, ElementOp::bitwise_xor, "Just one is not 0.", true},
});

using Out = std::optional<Target>;
constexpr const char* kInPlaceDoc = "In place. Returns the target, whose layout stays.";

void bind_unary(const Scopes& in, const Spelling& op) {
  in.ops.def<Input, Out>(
      concat(op.name, "(x, out=None)"), op.doc,
      [&op](const Operand& x, const auto& out) { return compute_into(op.spec(), out, {&x}); });
  in.ops.def<Target>(concat(op.in_place, "(target)"), kInPlaceDoc, [&op](const auto& target) {
    const Operand x = operand_of(target);
    return compute_elements(op.spec_in_place(), &target, {&x});
  });
  if (op.symbol == nullptr) return;
  in.methods.def<Tensor>(concat("__", op.symbol, "__"), "", [&op]<class T>(const T& self) {
    const Operand x = operand_of(self);
    return compute_elements<T>(op.spec(), nullptr, {&x});
  });
}

void bind_binary(const Scopes& in, const Spelling& op) {
  in.ops.def<Input, Input, Out>(concat(op.name, "(x, other, out=None)"), op.doc,
                                [&op](const Operand& x, const Operand& other, const auto& out) {
                                  return compute_into(op.spec(), out, {&x, &other});
                                });
  const auto in_place = [&op](const auto& target, const Operand& other) {
    const Operand x = operand_of(target);
    return compute_elements(op.spec_in_place(), &target, {&x, &other});
  };
  in.ops.def<Target, Input>(concat(op.in_place, "(target, other)"), kInPlaceDoc, in_place);
  if (op.symbol == nullptr) return;

  for (const bool reflected : {false, true}) {
    in.methods.def_operator<Tensor, Input>(
        concat(reflected ? "__r" : "__", op.symbol, "__(self, other)"),
        [&op, reflected]<class T>(const T& self, const Operand& other) {
          const Operand x = operand_of(self);
          return compute_elements<T>(op.spec(), nullptr,
                                     {reflected ? &other : &x, reflected ? &x : &other});
        });
    if (detail::is_comparison(op.op)) return;  // Python reflects these itself.
  }
  in.methods.def<Target, Input>(concat("__i", op.symbol, "__(self, other) -> Self"), "", in_place);
}

using Bound = std::optional<Input>;

template <class T>
T clamped(std::string_view op, const Operand& x, const Operand* low, const Operand* high,
          const T* out) {
  if (low != nullptr && high != nullptr) {
    return compute_elements({op, ElementOp::clamp}, out, {&x, low, high});
  }
  if (low != nullptr) return compute_elements({op, ElementOp::maximum}, out, {&x, low});
  if (high != nullptr) return compute_elements({op, ElementOp::minimum}, out, {&x, high});
  fail<ValueError>(op, "`min` and `max` are both None");
}

}  // namespace

void bind_elementwise(const Scopes& in) {
  for (const Spelling& op : kUnary) bind_unary(in, op);
  for (const Spelling& op : kBinary) bind_binary(in, op);
  in.methods.def<Tensor>("__pos__", "", [](const auto& x) { return clone(x); });

  in.functions.def<Input, Input, Input, Out>(
      "where(condition, x, other, out=None)", "x where the condition holds, and else `other`.",
      [](const Operand& condition, const Operand& x, const Operand& other, const auto& out) {
        return compute_into({"where", ElementOp::where}, out, {&condition, &x, &other});
      });
  in.ops.def<Input, Bound, Bound, Out>(
      "clamp(x, min=None, max=None, out=None)", "x, held between the bounds.",
      [](const Operand& x, const Operand* low, const Operand* high, const auto& out) {
        return clamped("clamp", x, low, high, out ? &*out : nullptr);
      });
  in.ops.def<Target, Bound, Bound>("clamp_(target, min=None, max=None)", kInPlaceDoc,
                                   [](const auto& target, const Operand* low, const Operand* high) {
                                     return clamped("clamp_", operand_of(target), low, high,
                                                    &target);
                                   });
}

}  // namespace stridemesh::python
