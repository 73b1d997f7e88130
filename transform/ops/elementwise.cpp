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
  OpDef op = element_op({"clamp", ElementOp::clamp, R"(
Limits each element to a range. NaN stays NaN.
min: The lower bound, a tensor or a number. None means that there is none.
max: The upper bound, likewise.
ValueError: Both bounds are None, or the shapes do not broadcast.
TypeError: The operands promote to bool or complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.clamp(x, -0.5, 1).numpy()
array([-0.5,  0. ,  1. ]))"});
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
  OpDef op = element_op({"where", ElementOp::where, R"(
Chooses each element from one of two operands.
condition: A tensor of bool.
x: The value where the condition is true, a tensor or a number.
other: The value where it is false, a tensor or a number.
TypeError: The condition is not of bool.
>>> condition, x = np.array([True, False, True]), np.array([1.0, 2.0, 3.0])
>>> sm.where(condition, x, -x).numpy()
array([ 1., -2.,  3.]))"});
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

const OpDef& kAddOp = define_element({"add",
                                      ElementOp::add,
                                      R"(
Returns `x + other`, element by element.
>>> x, other = np.array([-1.0, 0.0, 2.0]), np.array([4.0, 5.0, 8.0])
>>> sm.add(x, other).numpy()
array([ 3.,  5., 10.]))",
                                      "add",
                                      {passed("x"), passed("other")}});

const OpDef& kSubOp =
    define_element({"sub",
                    ElementOp::sub,
                    R"(
Returns `x - other`, element by element.
TypeError: The operands promote to bool.
>>> x, other = np.array([-1.0, 0.0, 2.0]), np.array([4.0, 5.0, 8.0])
>>> sm.sub(x, other).numpy()
array([-5., -5., -6.]))",
                    "sub",
                    {passed("x"), {"other", [](G g, A /*a*/) { return -g; }, kReadsNothing}}});

const OpDef& kMulOp =
    define_element({"mul",
                    ElementOp::mul,
                    R"(
Returns `x * other`, element by element.
>>> x, other = np.array([-1.0, 0.0, 2.0]), np.array([4.0, 5.0, 8.0])
>>> sm.mul(x, other).numpy()
array([-4.,  0., 16.]))",
                    "mul",
                    {holomorphic({"x", [](G g, A a) { return g * a[1]; }, Names{"other"}}),
                     holomorphic({"other", [](G g, A a) { return g * a[0]; }, Names{"x"}})}});

const OpDef& kDivOp =
    define_element({"div",
                    ElementOp::div,
                    R"(
Returns `x / other`, element by element. Integers give float32.
>>> x, other = np.array([-1.0, 0.0, 2.0]), np.array([4.0, 5.0, 8.0])
>>> sm.div(x, other).numpy()
array([-0.25,  0.  ,  0.25]))",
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
     R"(
Returns `x ** other`, element by element.
TypeError: The operands promote to bool.
>>> x = np.array([1.0, 4.0])
>>> sm.pow(x, 2).numpy()
array([ 1., 16.]))",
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
                                              R"(
Returns `x // other`: the quotient, rounded toward minus infinity. An integer that is divided by
an element 0 gives 0, but dividing integers by the number 0 raises ValueError.
TypeError: The operands promote to bool or complex numbers.
>>> x = np.array([-7.0, 7.0])
>>> sm.floor_divide(x, 2).numpy()
array([-4.,  3.]))",
                                              "floordiv",
                                              {constant("x"), constant("other")}});

const OpDef& kRemainderOp = define_element(
    {"remainder",
     ElementOp::remainder,
     R"(
Returns `x % other`: the remainder that has the sign of `other`. An integer that is divided by
an element 0 gives 0, but dividing integers by the number 0 raises ValueError.
TypeError: The operands promote to bool or complex numbers.
>>> x = np.array([-7.0, 7.0])
>>> sm.remainder(x, 3).numpy()
array([2., 1.]))",
     "mod",
     {passed("x"),
      {"other", [](G g, A a) { return -g * floor_divide(a[0], a[1]); }, Names{"x", "other"}}}});

const OpDef& kMinimumOp = define_element({"minimum", ElementOp::minimum, R"(
Returns the smaller of each pair of elements, or NaN if either is NaN.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 2.0, np.nan])
>>> sm.minimum(x, 0).numpy()
array([-1.,  0., nan]))",
                                          nullptr, of_choice(false)});
const OpDef& kMaximumOp = define_element({"maximum", ElementOp::maximum, R"(
Returns the larger of each pair of elements, or NaN if either is NaN.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 2.0, np.nan])
>>> sm.maximum(x, 0).numpy()
array([ 0.,  2., nan]))",
                                          nullptr, of_choice(true)});

const OpDef& kNegOp = define_element({"neg",
                                      ElementOp::neg,
                                      R"(
Returns `-x`, element by element.
TypeError: `x` holds bool.
>>> x = np.array([-1.0, 2.0])
>>> sm.neg(x).numpy()
array([ 1., -2.]))",
                                      "neg",
                                      {{"x", [](G g, A /*a*/) { return -g; }, kReadsNothing}}});

const OpDef& kAbsOp =
    define_element({"abs",
                    ElementOp::abs,
                    R"(
Returns the magnitude of each element. That of a complex number is real.
TypeError: `x` holds bool.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.abs(x).numpy()
array([1., 0., 2.]))",
                    "abs",
                    {{"x", [](G g, A a) { return g * sign_of(wide(a, 0)); }, Names{"x"}}}});

const OpDef& kReluOp = define_element({"relu",
                                       ElementOp::relu,
                                       R"(
Returns each element that is positive, and 0 for the others.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.relu(x).numpy()
array([0., 0., 2.]))",
                                       nullptr,
                                       {by_kernel(ElementOp::relu_grad)}});
const OpDef& kGeluOp = define_element({"gelu",
                                       ElementOp::gelu,
                                       R"(
Returns the Gaussian error linear unit, `x * (1 + erf(x / sqrt(2))) / 2`.
TypeError: `x` holds bool, integers or complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.gelu(x).numpy()
array([-0.15865525,  0.        ,  1.95449974]))",
                                       nullptr,
                                       {by_kernel(ElementOp::gelu_grad)}});
const OpDef& kSiluOp = define_element({"silu",
                                       ElementOp::silu,
                                       R"(
Returns the sigmoid linear unit, `x * sigmoid(x)`.
TypeError: `x` holds bool, integers or complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.silu(x).numpy()
array([-0.26894142,  0.        ,  1.76159416]))",
                                       nullptr,
                                       {by_kernel(ElementOp::silu_grad)}});

const OpDef& kExpOp = define_element({"exp",
                                      ElementOp::exp,
                                      R"(
Returns e to the power of each element. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.exp(x).numpy()
array([0.36787944, 1.        , 7.3890561 ]))",
                                      nullptr,
                                      {chained("result", [](G y) { return y; })}});

const OpDef& kLogOp =
    define_element({"log",
                    ElementOp::log,
                    R"(
Returns the natural logarithm of each element. Integers give float32.
>>> x = np.array([1.0, 4.0])
>>> sm.log(x).numpy()
array([0.        , 1.38629436]))",
                    nullptr,
                    {holomorphic({"x", [](G g, A a) { return g / wide(a, 0); }, Names{"x"}})},
                    positive_sample});

const OpDef& kSqrtOp = define_element({"sqrt",
                                       ElementOp::sqrt,
                                       R"(
Returns the square root of each element. Integers give float32.
>>> x = np.array([1.0, 4.0])
>>> sm.sqrt(x).numpy()
array([1., 2.]))",
                                       nullptr,
                                       {chained("result", [](G y) { return 0.5 / y; })},
                                       positive_sample});

const OpDef& kRsqrtOp = define_element({"rsqrt",
                                        ElementOp::rsqrt,
                                        R"(
Returns `1 / sqrt(x)`, element by element. Integers give float32.
>>> x = np.array([1.0, 4.0])
>>> sm.rsqrt(x).numpy()
array([1. , 0.5]))",
                                        nullptr,
                                        {chained("result", [](G y) { return -0.5 * y * y * y; })},
                                        positive_sample});

const OpDef& kTanhOp = define_element({"tanh",
                                       ElementOp::tanh,
                                       R"(
Returns the hyperbolic tangent of each element. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.tanh(x).numpy()
array([-0.76159416,  0.        ,  0.96402758]))",
                                       nullptr,
                                       {chained("result", [](G y) { return 1 - y * y; })}});

const OpDef& kSigmoidOp = define_element({"sigmoid",
                                          ElementOp::sigmoid,
                                          R"(
Returns the logistic function, `1 / (1 + exp(-x))`. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.sigmoid(x).numpy()
array([0.26894142, 0.5       , 0.88079708]))",
                                          nullptr,
                                          {chained("result", [](G y) { return mul_(1 - y, y); })}});

const OpDef& kClampOp = define_builtin(clamp_op());
const OpDef& kWhereOp = define_builtin(where_op());

const OpDef& kEqOp = define_element({"eq",
                                     ElementOp::eq,
                                     R"(
Returns whether `x == other`, as a tensor of bool.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.eq(x, 0).numpy()
array([False,  True, False]))",
                                     "eq",
                                     {},
                                     bits_sample});
const OpDef& kNeOp = define_element({"ne",
                                     ElementOp::ne,
                                     R"(
Returns whether `x != other`, as a tensor of bool.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.ne(x, 0).numpy()
array([ True, False,  True]))",
                                     "ne",
                                     {},
                                     bits_sample});
const OpDef& kLtOp = define_element({"lt",
                                     ElementOp::lt,
                                     R"(
Returns whether `x < other`, as a tensor of bool.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.lt(x, 0).numpy()
array([ True, False, False]))",
                                     "lt",
                                     {},
                                     bits_sample});
const OpDef& kLeOp = define_element({"le",
                                     ElementOp::le,
                                     R"(
Returns whether `x <= other`, as a tensor of bool.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.le(x, 0).numpy()
array([ True,  True, False]))",
                                     "le",
                                     {},
                                     bits_sample});
const OpDef& kGtOp = define_element({"gt",
                                     ElementOp::gt,
                                     R"(
Returns whether `x > other`, as a tensor of bool.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.gt(x, 0).numpy()
array([False, False,  True]))",
                                     "gt",
                                     {},
                                     bits_sample});
const OpDef& kGeOp = define_element({"ge",
                                     ElementOp::ge,
                                     R"(
Returns whether `x >= other`, as a tensor of bool.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.ge(x, 0).numpy()
array([False,  True,  True]))",
                                     "ge",
                                     {},
                                     bits_sample});

const OpDef& kBitwiseAndOp = define_element({"bitwise_and",
                                             ElementOp::bitwise_and,
                                             R"(
Returns `x & other`, the bits that are set in both operands.
TypeError: The operands promote to floats or complex numbers.
>>> x = np.array([1, 2, 3])
>>> sm.bitwise_and(x, 2).numpy()
array([0, 2, 2]))",
                                             "and",
                                             {},
                                             bits_sample});
const OpDef& kBitwiseOrOp = define_element({"bitwise_or",
                                            ElementOp::bitwise_or,
                                            R"(
Returns `x | other`, the bits that are set in either operand.
TypeError: The operands promote to floats or complex numbers.
>>> x = np.array([1, 2, 3])
>>> sm.bitwise_or(x, 2).numpy()
array([3, 2, 3]))",
                                            "or",
                                            {},
                                            bits_sample});
const OpDef& kBitwiseXorOp = define_element({"bitwise_xor",
                                             ElementOp::bitwise_xor,
                                             R"(
Returns `x ^ other`, the bits that are set in exactly one operand.
TypeError: The operands promote to floats or complex numbers.
>>> x = np.array([1, 2, 3])
>>> sm.bitwise_xor(x, 2).numpy()
array([3, 0, 1]))",
                                             "xor",
                                             {},
                                             bits_sample});
const OpDef& kBitwiseNotOp = define_element({"bitwise_not",
                                             ElementOp::bitwise_not,
                                             R"(
Returns `~x`, in which every bit is inverted.
TypeError: `x` holds floats or complex numbers.
>>> x = np.array([0, 1, -3])
>>> sm.bitwise_not(x).numpy()
array([-1, -2,  2]))",
                                             "invert",
                                             {},
                                             bits_sample});

const OpDef& kLogicalAndOp = define_element({"logical_and",
                                             ElementOp::bitwise_and,
                                             R"(
Returns whether both elements are nonzero, as a tensor of bool.
>>> x = np.array([0, 0, 2])
>>> sm.logical_and(x, [0, 5, 5]).numpy()
array([False, False,  True]))",
                                             nullptr,
                                             {},
                                             bits_sample,
                                             true});
const OpDef& kLogicalOrOp = define_element({"logical_or",
                                            ElementOp::bitwise_or,
                                            R"(
Returns whether either element is nonzero, as a tensor of bool.
>>> x = np.array([0, 0, 2])
>>> sm.logical_or(x, [0, 5, 5]).numpy()
array([False,  True,  True]))",
                                            nullptr,
                                            {},
                                            bits_sample,
                                            true});
const OpDef& kLogicalXorOp = define_element({"logical_xor",
                                             ElementOp::bitwise_xor,
                                             R"(
Returns whether exactly one of two elements is nonzero, as a tensor of bool.
>>> x = np.array([0, 0, 2])
>>> sm.logical_xor(x, [0, 5, 5]).numpy()
array([False,  True, False]))",
                                             nullptr,
                                             {},
                                             bits_sample,
                                             true});
const OpDef& kLogicalNotOp = define_element({"logical_not",
                                             ElementOp::bitwise_not,
                                             R"(
Returns whether each element is 0, as a tensor of bool.
>>> x = np.array([0, 0, 2])
>>> sm.logical_not(x).numpy()
array([ True,  True, False]))",
                                             nullptr,
                                             {},
                                             bits_sample,
                                             true});

}  // namespace stridemesh::detail
