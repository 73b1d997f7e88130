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
    {"x.sin()", "The sine.", floats, {}, "(5)", {[](X g, X x, X) { return g * cos(x); }}},
    {"x.cos()", "The cosine.", floats, {}, "(5)", {[](X g, X x, X) { return -g * sin(x); }}},
    {"x.tan()", "The tangent.", floats, {}, "u(5)",
     {[](X g, X x, X) { return g / square(cos(x)); }}},
    {"x.asin()", "The inverse sine.", floats, {}, "u(5)",
     {[](X g, X x, X) { return g * rsqrt((1 - x) * (1 + x)); }}},
    {"x.acos()", "The inverse cosine.", floats, {}, "u(5)",
     {[](X g, X x, X) { return -g * rsqrt((1 - x) * (1 + x)); }}},
    {"x.atan()", "The inverse tangent.", floats, {}, "(5)",
     {[](X g, X x, X) { return g / (1 + x * x); }}},
    {"x.sinh()", "The hyperbolic sine.", floats, {}, "(5)",
     {[](X g, X x, X) { return g * cosh(x); }}},
    {"x.cosh()", "The hyperbolic cosine.", floats, {}, "(5)",
     {[](X g, X x, X) { return g * sinh(x); }}},
    {"x.asinh()", "The inverse hyperbolic sine.", floats, {}, "(5)",
     {[](X g, X x, X) { return g / hypot(x, 1); }}},
    {"x.acosh()", "The inverse hyperbolic cosine.", floats, {}, "g(5)",
     {[](X g, X x, X) { return g * rsqrt((x - 1) * (x + 1)); }}},
    {"x.atanh()", "The inverse hyperbolic tangent.", floats, {}, "u(5)",
     {[](X g, X x, X) { return g / ((1 - x) * (1 + x)); }}},
    {"x.erf()", "The error function.", floats, {}, "(5)",
     {[](X g, X x, X) { return g * erf_slope(x); }}},
    {"x.erfc()", "1 - erf(x), with no loss for large x.", floats, {}, "(5)",
     {[](X g, X x, X) { return -g * erf_slope(x); }}},
    {"x.expm1()", "exp(x) - 1, with no loss for small x.", floats, expm1_by_exp, "(5)",
     {[](X g, X x, X) { return g * exp(x); }}},
    {"x.log1p()", "log(1 + x), with no loss for small x.", floats, log1p_by_log, "+(5)",
     {[](X g, X x, X) { return g / (1 + x); }}},
    {"x.log2()", "The logarithm to base 2.", floats,
     [](X x, A) { return log(x) / std::numbers::ln2; }, "+(5)",
     {[](X g, X x, X) { return g / (x * std::numbers::ln2); }}},
    {"x.log10()", "The logarithm to base 10.", floats,
     [](X x, A) { return log(x) / std::numbers::ln10; }, "+(5)",
     {[](X g, X x, X) { return g / (x * std::numbers::ln10); }}},
    {"x.floor()", "Rounds down.", promoted, floor_by_division, "(5); 9(3)", {no_slope}},
    {"x.ceil()", "Rounds up.", promoted, ceil_by_division, "(5)", {no_slope}},
    {"x.trunc()", "Rounds toward 0.", promoted,
     [](X x, A a) { return where(x < 0, ceil_by_division(x, a), floor_by_division(x, a)); }, "(5)",
     {no_slope}},
    {"x.round()", "Rounds to the nearest integer, and halves to the even one.", promoted,
     round_by_division, "(5)", {no_slope}},
    {"x.atan2(other)", "The angle of the point (other, x).", floats, {}, "(2,3) (3)",
     {[](X g, X x, X y) { return g * over_squared_radius(y, x); },
      [](X g, X x, X y) { return -g * over_squared_radius(x, y); }}},
    {"x.hypot(other)", "sqrt(x * x + other * other), without overflow.", floats, {}, "(2,3) (3)",
     {[](X g, X x, X y) { return g * (x / hypot(x, y)); },
      [](X g, X x, X y) { return g * (y / hypot(x, y)); }}},
    {"x.copysign(other)", "The magnitude of x with the sign of `other`.", floats,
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
