#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/element_rule.h>
#include <stridemesh/transform/ops/elementwise.h>

namespace stridemesh::detail {
namespace {

using G = const AnyTensor&;
using A = const GradientArgs&;

struct ElementDef {
  const char* name;
  ElementOp kernel;
  const char* doc;
  const char* symbol = nullptr;
  std::vector<OpGradient> gradients{};
  DenseTensor (*draw)(const Dims&) = sample;
  bool on_truth = false;
};

OpDef element_op(const ElementDef& own) {
  const ElementOp op = own.kernel;
  const int count = info_of(op).inputs;
  std::vector<OpParam> params{{"x", ArgType::operand}};
  if (count > 1) params.push_back({"other", ArgType::operand});
  return {
      .name = own.name,
      .doc = own.doc,
      .params = params,
      .rule = [op,
               truth = own.on_truth](const OpArgs& args) { return element_rule(args, op, truth); },
      .commutes = [op](const auto&... args) { return element_commutes(op, args...); },
      .kernels = {on_any_device([op](const KernelArgs& local) { run_element_kernel(op, local); })},
      .gradients = own.gradients,
      .samples =
          [count, draw = own.draw] {
            if (count == 1) return OpSamples{{draw({3, 5})}, {draw({})}};
            return OpSamples{
                {draw({3, 5}), draw({3, 5})}, {draw({3, 1}), draw({2, 1, 4})}, {draw({5}), 2}};
          },
      .traits = {.is_method = true, .is_elementwise = true, .symbol = own.symbol}};
}

const OpDef& define_element(const ElementDef& own) { return define_builtin(element_op(own)); }

/// An operand that is a number has no gradient, but may stand in that of another.
AnyTensor wide(A args, int place) {
  const auto* number = args[place].get_if<Scalar>();
  if (number == nullptr) return widened(args.name, args.tensor(place));
  const DType dtype = is_complex(number->dtype()) ? DType::complex128 : DType::float64;
  return AnyTensor(full({}, *number, dtype));
}

/// dout times a derivative, which is written in x, or in the result if that is what it reads.
OpGradient chained(const char* reads, AnyTensor (*derivative)(G value)) {
  const auto formula = [=](G g, A a) {
    return g * derivative(*reads == 'x' ? wide(a, 0) : widened(a.name, a.result()));
  };
  return holomorphic({"x", formula, Names{reads}});
}

/// The gradient that a device's kernel gives from x and dout.
OpGradient by_kernel(ElementOp kernel) {
  const OpDef& op = define_element({concat("_", info_of(kernel).name).c_str(), kernel, ""});
  return {"x", [&op](G g, A a) { return run_as(a.name, op, a[0], g); }, Names{"x"}};
}

OpGradient passed(const char* param) {
  return {param, [](G g, A /*a*/) { return g; }, kReadsNothing};
}

OpGradient constant(const char* param) {
  return {param, [](G g, A /*a*/) { return zeros_like(g); }, kReadsNothing};
}

/// Equal operands get half each.
std::vector<OpGradient> of_choice(bool picks_larger) {
  const auto share = [=](int own) {
    return [=](G g, A a) {
      const AnyTensor loses = picks_larger ? a[own] < a[1 - own] : a[own] > a[1 - own];
      return where(loses, 0, where(a[0] == a[1], g / 2, g));
    };
  };
  return {{"x", share(0), Names{"x", "other"}}, {"other", share(1), Names{"x", "other"}}};
}

DenseTensor bits_sample(const Dims& shape) { return id_sample(shape, 4); }

/// With one bound it is maximum or minimum.
ElementOp clamp_kernel(const OpArgs& args) {
  if (args.has(1)) return args.has(2) ? ElementOp::clamp : ElementOp::maximum;
  if (!args.has(2)) fail<ValueError>(args.name, "`min` and `max` are both None");
  return ElementOp::minimum;
}

OpDef clamp_op() {
  OpDef op = element_op({"clamp", ElementOp::clamp, "x, held between the bounds."});
  op.params = {
      op.params[0], {"min", ArgType::operand, kOptional}, {"max", ArgType::operand, kOptional}};
  op.rule = [](const OpArgs& args) { return element_rule(args, clamp_kernel(args)); };
  op.commutes = [](const OpArgs& args, const auto&... rest) {
    return element_commutes(clamp_kernel(args), args, rest...);
  };
  const Names all{"x", "min", "max"};
  op.gradients = {
      {"x",
       [](G g, A a) {
         const AnyTensor above = a.has(1) ? where(a[0] >= a[1], g, 0) : g;
         return a.has(2) ? where(a[0] <= a[2], above, 0) : above;
       },
       all},
      {"min",
       [](G g, A a) { return where(a[0] < a[1], a.has(2) ? where(a[1] < a[2], g, 0) : g, 0); },
       all},
      {"max",
       [](G g, A a) { return where(a.has(1) ? (a[0] > a[2]) | (a[2] < a[1]) : a[0] > a[2], g, 0); },
       all}};
  op.samples = [] {
    return OpSamples{{sample({3, 5}), sample({5}), sample({3, 1})},
                     {sample({7}), -1, 1},
                     {sample({7}), {}, sample({7})}};
  };
  return op;
}

OpDef where_op() {
  OpDef op =
      element_op({"where", ElementOp::where, "x where the condition holds, and else `other`."});
  op.params.insert(op.params.begin(), {"condition", ArgType::operand});
  op.gradients = {{"x", [](G g, A a) { return where(a[0], g, 0); }, Names{"condition"}},
                  {"other", [](G g, A a) { return where(a[0], 0, g); }, Names{"condition"}}};
  op.samples = [] {
    return OpSamples{{mask_sample({3, 5}), sample({5}), sample({3, 1})},
                     {mask_sample({4}), sample({4}), 2}};
  };
  op.traits.is_method = false;
  return op;
}

}  // namespace

const OpDef& kAddOp =
    define_element({"add", ElementOp::add, "x + other", "add", {passed("x"), passed("other")}});

const OpDef& kSubOp =
    define_element({"sub",
                    ElementOp::sub,
                    "x - other",
                    "sub",
                    {passed("x"), {"other", [](G g, A /*a*/) { return -g; }, kReadsNothing}}});

const OpDef& kMulOp =
    define_element({"mul",
                    ElementOp::mul,
                    "x * other",
                    "mul",
                    {holomorphic({"x", [](G g, A a) { return g * a[1]; }, Names{"other"}}),
                     holomorphic({"other", [](G g, A a) { return g * a[0]; }, Names{"x"}})}});

const OpDef& kDivOp =
    define_element({"div",
                    ElementOp::div,
                    "x / other. Integers give float32.",
                    "truediv",
                    {holomorphic({"x", [](G g, A a) { return g / a[1]; }, Names{"other"}}),
                     holomorphic({"other",
                                  [](G g, A a) {
                                    const AnyTensor divisor = wide(a, 1);
                                    return neg_(widened(a.name, g) / divisor * a[0] / divisor);
                                  },
                                  Names{"x", "other"}})}});

const OpDef& kPowOp = define_element(
    {"pow",
     ElementOp::pow,
     "x ** other",
     "pow",
     {holomorphic({"x",
                   [](G g, A a) {
                     const AnyTensor power = wide(a, 1);
                     return where(power == 0, 0, g * (power * pow(wide(a, 0), power - 1)));
                   },
                   Names{"x", "other"}}),
      holomorphic({"other",
                   [](G g, A a) {
                     const AnyTensor base = wide(a, 0);
                     const AnyTensor is_flat = (base == 0) & (real(wide(a, 1)) >= 0);
                     const AnyTensor logarithm = log(to(base, accumulator_of(g.dtype())));
                     return g * where(is_flat, 0, a.result() * logarithm);
                   },
                   Names{"x", "other", "result"}})},
     positive_sample});

const OpDef& kFloorDivideOp = define_element({"floor_divide",
                                              ElementOp::floor_divide,
                                              "x // other",
                                              "floordiv",
                                              {constant("x"), constant("other")}});

const OpDef& kRemainderOp = define_element(
    {"remainder",
     ElementOp::remainder,
     "x % other",
     "mod",
     {passed("x"),
      {"other", [](G g, A a) { return -g * floor_divide(a[0], a[1]); }, Names{"x", "other"}}}});

const OpDef& kMinimumOp = define_element(
    {"minimum", ElementOp::minimum, "The smaller; it keeps NaN.", nullptr, of_choice(false)});
const OpDef& kMaximumOp = define_element(
    {"maximum", ElementOp::maximum, "The larger; it keeps NaN.", nullptr, of_choice(true)});

const OpDef& kNegOp = define_element(
    {"neg", ElementOp::neg, "-x", "neg", {{"x", [](G g, A /*a*/) { return -g; }, kReadsNothing}}});

const OpDef& kAbsOp =
    define_element({"abs",
                    ElementOp::abs,
                    "The magnitude.",
                    "abs",
                    {{"x", [](G g, A a) { return g * sign_of(wide(a, 0)); }, Names{"x"}}}});

const OpDef& kReluOp = define_element(
    {"relu", ElementOp::relu, "maximum(x, 0)", nullptr, {by_kernel(ElementOp::relu_grad)}});
const OpDef& kGeluOp = define_element({"gelu",
                                       ElementOp::gelu,
                                       "The exact GELU, with erf.",
                                       nullptr,
                                       {by_kernel(ElementOp::gelu_grad)}});
const OpDef& kSiluOp = define_element(
    {"silu", ElementOp::silu, "x * sigmoid(x)", nullptr, {by_kernel(ElementOp::silu_grad)}});

const OpDef& kExpOp = define_element(
    {"exp", ElementOp::exp, "e to the power x.", nullptr, {chained("result", [](G y) {
       return y;
     })}});

const OpDef& kLogOp =
    define_element({"log",
                    ElementOp::log,
                    "The natural logarithm.",
                    nullptr,
                    {holomorphic({"x", [](G g, A a) { return g / wide(a, 0); }, Names{"x"}})},
                    positive_sample});

const OpDef& kSqrtOp = define_element({"sqrt",
                                       ElementOp::sqrt,
                                       "The square root.",
                                       nullptr,
                                       {chained("result", [](G y) { return 0.5 / y; })},
                                       positive_sample});

const OpDef& kRsqrtOp = define_element({"rsqrt",
                                        ElementOp::rsqrt,
                                        "1 / sqrt(x)",
                                        nullptr,
                                        {chained("result", [](G y) { return -0.5 * y * y * y; })},
                                        positive_sample});

const OpDef& kTanhOp = define_element(
    {"tanh", ElementOp::tanh, "The hyperbolic tangent.", nullptr, {chained("result", [](G y) {
       return 1 - y * y;
     })}});

const OpDef& kSigmoidOp = define_element(
    {"sigmoid", ElementOp::sigmoid, "1 / (1 + exp(-x))", nullptr, {chained("result", [](G y) {
       return mul_(1 - y, y);
     })}});

const OpDef& kClampOp = define_builtin(clamp_op());
const OpDef& kWhereOp = define_builtin(where_op());

const OpDef& kEqOp = define_element({"eq", ElementOp::eq, "x == other", "eq", {}, bits_sample});
const OpDef& kNeOp = define_element({"ne", ElementOp::ne, "x != other", "ne", {}, bits_sample});
const OpDef& kLtOp = define_element({"lt", ElementOp::lt, "x < other", "lt", {}, bits_sample});
const OpDef& kLeOp = define_element({"le", ElementOp::le, "x <= other", "le", {}, bits_sample});
const OpDef& kGtOp = define_element({"gt", ElementOp::gt, "x > other", "gt", {}, bits_sample});
const OpDef& kGeOp = define_element({"ge", ElementOp::ge, "x >= other", "ge", {}, bits_sample});

const OpDef& kBitwiseAndOp =
    define_element({"bitwise_and", ElementOp::bitwise_and, "x & other", "and", {}, bits_sample});
const OpDef& kBitwiseOrOp =
    define_element({"bitwise_or", ElementOp::bitwise_or, "x | other", "or", {}, bits_sample});
const OpDef& kBitwiseXorOp =
    define_element({"bitwise_xor", ElementOp::bitwise_xor, "x ^ other", "xor", {}, bits_sample});
const OpDef& kBitwiseNotOp =
    define_element({"bitwise_not", ElementOp::bitwise_not, "~x", "invert", {}, bits_sample});

const OpDef& kLogicalAndOp = define_element(
    {"logical_and", ElementOp::bitwise_and, "Both are not 0.", nullptr, {}, bits_sample, true});
const OpDef& kLogicalOrOp = define_element(
    {"logical_or", ElementOp::bitwise_or, "Either is not 0.", nullptr, {}, bits_sample, true});
const OpDef& kLogicalXorOp = define_element(
    {"logical_xor", ElementOp::bitwise_xor, "Just one is not 0.", nullptr, {}, bits_sample, true});
const OpDef& kLogicalNotOp = define_element(
    {"logical_not", ElementOp::bitwise_not, "x == 0", nullptr, {}, bits_sample, true});

}  // namespace stridemesh::detail
