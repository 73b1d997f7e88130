// The functions of kernels/math_op.h. A row's body serves the devices that have no such kernel.

#include <cmath>
#include <numbers>

#include <stridemesh/kernels/math_op.h>
#include <stridemesh/transform/ops/derived/table.h>
#include <stridemesh/transform/ops/element_rule.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

AnyTensor floor_by_division(X x, A /*a*/) {
  return is_floating_point(x.dtype()) ? where(isinf(x), x, floor_divide(x, 1)) : x;
}

AnyTensor ceil_by_division(X x, A a) { return -floor_by_division(-x, a); }

AnyTensor round_by_division(X x, A a) {
  if (!is_floating_point(x.dtype())) return x;
  const AnyTensor low = floor_by_division(x, a);
  const AnyTensor rest = x - low;
  const AnyTensor near =
      where((rest > 0.5) | ((rest == 0.5) & (remainder(low, 2) == 1)), low + 1, low);
  return where(near == 0, x * 0, near);
}

// Both are Kahan's: the rounding of u cancels in the quotient.
AnyTensor log1p_by_log(X x, A /*a*/) {
  const AnyTensor u = 1 + x;
  return where((u == 1) | (u == HUGE_VAL), x, log(u) * (x / (u - 1)));
}

AnyTensor expm1_by_exp(X x, A /*a*/) {
  const AnyTensor u = exp(x);
  return where(u == 1, x, where(abs(x) < 1, (u - 1) * (x / log(u)), u - 1));
}

AnyTensor erf_slope(X x) { return exp(-x * x) * (2 * std::numbers::inv_sqrtpi); }

/// x over the square of the radius, and 0 at the origin.
AnyTensor over_squared_radius(X x, X y) {
  const AnyTensor radius = hypot(x, y);
  return where(radius == 0, 0, x / radius / radius);
}

// In the order of MathOp.
// clang-format off
constexpr std::array<Row, kMathOpCount> kMathRows{{
    {"x.sin()", R"(
Returns the sine of each element, which is an angle in radians. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([0.0, np.pi / 6])
>>> sm.sin(x).numpy()
array([0. , 0.5]))",
     floats, {}, "(5)", {[](X g, X x, X) { return g * cos(x); }}},
    {"x.cos()", R"(
Returns the cosine of each element, which is an angle in radians. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([0.0, np.pi / 3])
>>> sm.cos(x).numpy()
array([1. , 0.5]))",
     floats, {}, "(5)", {[](X g, X x, X) { return -g * sin(x); }}},
    {"x.tan()", R"(
Returns the tangent of each element, which is an angle in radians. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([0.0, np.pi / 4])
>>> sm.tan(x).numpy()
array([0., 1.]))",
     floats, {}, "u(5)",
     {[](X g, X x, X) { return g / square(cos(x)); }}},
    {"x.asin()", R"(
Returns the inverse sine in radians, or NaN for an element outside [-1, 1]. Integers give
float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-0.5, 0.5])
>>> sm.asin(x).numpy()
array([-0.52359878,  0.52359878]))",
     floats, {}, "u(5)",
     {[](X g, X x, X) { return g * rsqrt((1 - x) * (1 + x)); }}},
    {"x.acos()", R"(
Returns the inverse cosine in radians, or NaN for an element outside [-1, 1]. Integers give
float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-0.5, 0.5])
>>> sm.acos(x).numpy()
array([2.0943951 , 1.04719755]))",
     floats, {}, "u(5)",
     {[](X g, X x, X) { return -g * rsqrt((1 - x) * (1 + x)); }}},
    {"x.atan()", R"(
Returns the inverse tangent of each element, in radians. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.atan(x).numpy()
array([-0.78539816,  0.        ,  1.10714872]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return g / (1 + x * x); }}},
    {"x.sinh()", R"(
Returns the hyperbolic sine of each element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.sinh(x).numpy()
array([-1.17520119,  0.        ,  3.62686041]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return g * cosh(x); }}},
    {"x.cosh()", R"(
Returns the hyperbolic cosine of each element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.cosh(x).numpy()
array([1.54308063, 1.        , 3.76219569]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return g * sinh(x); }}},
    {"x.asinh()", R"(
Returns the inverse hyperbolic sine of each element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.asinh(x).numpy()
array([-0.88137359,  0.        ,  1.44363548]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return g / hypot(x, 1); }}},
    {"x.acosh()", R"(
Returns the inverse hyperbolic cosine, or NaN for an element below 1. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([1.0, 4.0])
>>> sm.acosh(x).numpy()
array([0.        , 2.06343707]))",
     floats, {}, "g(5)",
     {[](X g, X x, X) { return g * rsqrt((x - 1) * (x + 1)); }}},
    {"x.atanh()", R"(
Returns the inverse hyperbolic tangent, or NaN for an element outside [-1, 1]. Integers give
float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-0.5, 0.5])
>>> sm.atanh(x).numpy()
array([-0.54930614,  0.54930614]))",
     floats, {}, "u(5)",
     {[](X g, X x, X) { return g / ((1 - x) * (1 + x)); }}},
    {"x.erf()", R"(
Returns the error function of each element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.erf(x).numpy()
array([-0.84270079,  0.        ,  0.99532227]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return g * erf_slope(x); }}},
    {"x.erfc()", R"(
Returns `1 - erf(x)`, without loss of precision for large elements. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.erfc(x).numpy()
array([1.84270079, 1.        , 0.00467773]))",
     floats, {}, "(5)",
     {[](X g, X x, X) { return -g * erf_slope(x); }}},
    {"x.expm1()", R"(
Returns `exp(x) - 1`, without loss of precision for elements near 0. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([1e-20, 1.0])
>>> sm.expm1(x).numpy()
array([1.00000000e-20, 1.71828183e+00]))",
     floats, expm1_by_exp, "(5)",
     {[](X g, X x, X) { return g * exp(x); }}},
    {"x.log1p()", R"(
Returns `log(1 + x)`, without loss of precision for elements near 0. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([1e-20, 1.0])
>>> sm.log1p(x).numpy()
array([1.00000000e-20, 6.93147181e-01]))",
     floats, log1p_by_log, "+(5)",
     {[](X g, X x, X) { return g / (1 + x); }}},
    {"x.log2()", R"(
Returns the logarithm of each element to base 2. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([1.0, 8.0])
>>> sm.log2(x).numpy()
array([0., 3.]))",
     floats,
     [](X x, A) { return log(x) / std::numbers::ln2; }, "+(5)",
     {[](X g, X x, X) { return g / (x * std::numbers::ln2); }}},
    {"x.log10()", R"(
Returns the logarithm of each element to base 10. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([1.0, 1000.0])
>>> sm.log10(x).numpy()
array([0., 3.]))",
     floats,
     [](X x, A) { return log(x) / std::numbers::ln10; }, "+(5)",
     {[](X g, X x, X) { return g / (x * std::numbers::ln10); }}},
    {"x.floor()", R"(
Rounds each element down to an integer, and keeps the dtype.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.5, 0.5, 2.7])
>>> sm.floor(x).numpy()
array([-2.,  0.,  2.]))",
     promoted, floor_by_division, "(5); 9(3)", {no_slope}},
    {"x.ceil()", R"(
Rounds each element up to an integer, and keeps the dtype.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.5, 0.5, 2.7])
>>> sm.ceil(x).numpy()
array([-1.,  1.,  3.]))",
     promoted, ceil_by_division, "(5)", {no_slope}},
    {"x.trunc()", R"(
Rounds each element toward 0, and keeps the dtype.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.5, 0.5, 2.7])
>>> sm.trunc(x).numpy()
array([-1.,  0.,  2.]))",
     promoted,
     [](X x, A a) { return where(x < 0, ceil_by_division(x, a), floor_by_division(x, a)); }, "(5)",
     {no_slope}},
    {"x.round()", R"(
Rounds each element to the nearest integer, and a half to the even one. The dtype stays.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.5, 0.5, 2.7])
>>> sm.round(x).numpy()
array([-2.,  0.,  3.]))",
     promoted,
     round_by_division, "(5)", {no_slope}},
    {"x.atan2(other)", R"(
Returns the angle in radians between the positive first axis and the point `(other, x)`.
Integers give float32.
TypeError: The operands promote to complex numbers.
>>> x = np.array([1.0, -1.0])
>>> sm.atan2(x, [0.0, -1.0]).numpy()
array([ 1.57079633, -2.35619449]))",
     floats, {}, "(2,3) (3)",
     {[](X g, X x, X y) { return g * over_squared_radius(y, x); },
      [](X g, X x, X y) { return -g * over_squared_radius(x, y); }}},
    {"x.hypot(other)", R"(
Returns `sqrt(x * x + other * other)`, without overflow in the squares. Integers give float32.
TypeError: The operands promote to complex numbers.
>>> x = np.array([3.0, 5.0])
>>> sm.hypot(x, [4.0, 12.0]).numpy()
array([ 5., 13.]))",
     floats, {}, "(2,3) (3)",
     {[](X g, X x, X y) { return g * (x / hypot(x, y)); },
      [](X g, X x, X y) { return g * (y / hypot(x, y)); }}},
    {"x.copysign(other)", R"(
Returns the magnitude of `x` with the sign of `other`. Integers give float32.
TypeError: The operands promote to complex numbers.
>>> x = np.array([1.0, -2.0])
>>> sm.copysign(x, [-5.0, 5.0]).numpy()
array([-1.,  2.]))",
     floats,
     [](X x, A a) { return where((a[1] < 0) | (1 / a[1] < 0), -abs(x), abs(x)); },
     "(2,3) (3); (3) -2",
     {[](X g, X x, X y) { return g * sign_of(x) * copysign(1, y); }, no_slope}},
}};
// clang-format on

void define_math(MathOp which) {
  const Row& row = kMathRows[static_cast<std::size_t>(which)];
  OpDef op = definition_of(row, true);
  if (std::get<0>(row.body) == nullptr) op.composite = nullptr;
  // Operands are promoted as for one of these, so the rounding ops keep integers.
  const ElementOp like = row.inputs == floats ? ElementOp::div : ElementOp::remainder;
  std::array<Kernel, 2> kernels;
  kernels[0].function = std::bind_front(math_on_cpu, which);
  kernels[1].function = std::bind_front(math_on_gpu, which);
  op.rule = [like, kernels](A args) {
    OpRule rule = element_rule(args, like);
    check_kind(args.name, rule.compute_dtype, kReals);
    rule.device_kernel = &kernels[leader_of(args).device().is_cpu() ? 0 : 1];
    return rule;
  };
  for (const DeviceType device : {DeviceType::cpu, DeviceType::cuda}) {
    OpKernel& kernel =
        op.kernels.emplace_back(on_any_device(std::bind_front(run_element_kernel, like)));
    kernel.device = device;
    if (row.inputs == floats) continue;
    kernel.dtypes = {DType::float32, DType::float64, DType::float16, DType::bfloat16};
  }
  define_builtin(std::move(op));
}

[[maybe_unused]] const bool has_math = [] {
  for (std::size_t i = 0; i < kMathOpCount; ++i) define_math(static_cast<MathOp>(i));
  return true;
}();

}  // namespace
}  // namespace stridemesh::detail::derived
