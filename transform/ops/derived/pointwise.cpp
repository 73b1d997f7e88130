// Elementwise ops and activations.

#include <cfloat>
#include <cmath>
#include <numbers>

#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

bool is_inexact(X x) { return (kind_of(x.dtype()) & kInexact) != 0; }

AnyTensor without_nan(X x, A a) {
  if (!is_inexact(x)) return x;
  check_kind(a.name, x.dtype(), kFloats);
  const double largest = x.dtype() == DType::float64    ? DBL_MAX
                         : x.dtype() == DType::float32  ? FLT_MAX
                         : x.dtype() == DType::bfloat16 ? 0x1.fep127
                                                        : 0x1.ffcp15;
  const auto given = [&](const char* name, double usual) {
    return a.has(name) ? a.real(name) : usual;
  };
  return where(isnan(x), given("nan", 0),
               where(x == HUGE_VAL, given("posinf", largest),
                     where(x == -HUGE_VAL, given("neginf", -largest), x)));
}

AnyTensor are_close(X x, A a) {
  const GradMode off(false);
  if (a.real("rtol") < 0 || a.real("atol") < 0) {
    fail<ValueError>(a.name, "the tolerances ", a.number("rtol"), " and ", a.number("atol"),
                     " must not be negative");
  }
  X y = a.tensor(1);
  const DType dtype = is_inexact(x) ? x.dtype() : DType::float32;
  const AnyTensor error = abs(to(x, dtype) - to(y, dtype));
  const AnyTensor allowed = a.real("atol") + a.real("rtol") * abs(to(y, dtype));
  const AnyTensor close = (x == y) | (isfinite(error) & (error <= allowed));
  return a.flag("equal_nan") ? close | (isnan(x) & isnan(y)) : close;
}

AnyTensor truncated_remainder(X x, A a) {
  X y = a.tensor(1);
  if (is_inexact(x)) return copysign(remainder(abs(x), abs(y)), x);
  const AnyTensor rest = remainder(x, y);
  return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest);
}

AnyTensor rounded_quotient(X x, A a) {
  X y = a.tensor(1);
  if (!a.has("rounding_mode")) return x / y;
  if (static_cast<Rounding>(a.integer("rounding_mode")) == Rounding::floor)
    return floor_divide(x, y);
  if (is_inexact(x)) return trunc(x / y);
  return floor_divide(x, y) + ((remainder(x, y) != 0) & ((x < 0) != (y < 0)));
}

AnyTensor round_to_decimals(X x, A a) {
  check_kind(a.name, x.dtype(), a.integer(1) == 0 ? kReals : kFloats);
  const double unit = std::pow(10.0, std::abs(a.real(1)));
  if (a.integer(1) == 0) return round(x);
  return a.integer(1) < 0 ? round(x / unit) * unit : round(x * unit) / unit;
}

/// Exact at both ends.
AnyTensor interpolated(X x, A a) {
  const AnyTensor span = a[1] - x;
  return where(abs(a[2]) < 0.5, x + a[2] * span, a[1] - span * (1 - a[2]));
}

AnyTensor log_of_sum(X x, A a) {
  const AnyTensor larger = maximum(x, a[1]);
  return where(isinf(larger), larger, larger + log1p(exp(-abs(x - a[1]))));
}

AnyTensor log_odds(X x, A a) {
  AnyTensor p = x;
  if (a.has("eps")) p = where(x < a["eps"], a["eps"], clamp_max(x, 1 - a.real("eps")));
  return log(p / (1 - p));
}

AnyTensor filled_under_mask(X x, A a) {
  const auto* value = a[2].get_if<AnyTensor>();
  if (value != nullptr && value->ndim() > 0) {
    fail<ValueError>(a.name, "the value must be one number, but its shape is ", value->shape());
  }
  if (value != nullptr) return where(a[1], to(*value, x.dtype()), x);
  return where(a[1], checked_cast(a.name, a.number(2), x.dtype()), x);
}

/// The inner where() keeps an overflow out of the gradient.
AnyTensor exponential_unit(X x, double alpha, double rate) {
  const AnyTensor is_positive = x > 0;
  return where(is_positive, x, scaled(expm1(scaled(where(is_positive, 0, x), rate)), alpha));
}

/// clamp(), whose gradient is 0 at the bounds too.
AnyTensor held_between(X x, const Scalar& low, const Scalar& high) {
  const AnyTensor is_inside = (x > low) & (x < high);
  const AnyTensor held = [&] {
    const GradMode off(false);
    return clamp(x, low, high);
  }();
  return where(is_inside, x, held);
}

AnyTensor hard_tanh(X x, A a) {
  if (a.real(1) > a.real(2)) {
    fail<ValueError>(a.name, "min_val ", a.number(1), " is greater than max_val ", a.number(2));
  }
  return held_between(x, a.number(1).to(x.dtype()), a.number(2).to(x.dtype()));
}

AnyTensor soft_plus(X x, A a) {
  const AnyTensor z = scaled(x, a.real("beta"));
  return where(z > a.real("threshold"), x, scaled(logaddexp(z, 0), 1 / a.real("beta")));
}

/// x * (1 + tanh(u)) / 2, written so that its left tail does not cancel.
AnyTensor gelu_with(X x, A a) {
  if (static_cast<Approximate>(a.integer(1)) == Approximate::none) return gelu(x);
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const AnyTensor near = clamp(x, -30, 30);
  return maximum(x, -30) * sigmoid(kScale * near * (1 + 0.044715 * near * near));
}

// clang-format off
constexpr auto kPointwiseRows = std::to_array<Row>({
    {"x.add.alpha(other, alpha:number=1)", "x + alpha * other", promoted,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(2)); }, "(2,3) (3) -2.5"},
    {"x.sub.alpha(other, alpha:number=1)", "x - alpha * other", promoted,
     [](X x, A a) { return x - scaled(a.tensor(1), a.number(2)); }, "(3) (3) 3"},
    {"rsub(x, other, alpha:number=1)", "other - alpha * x", promoted,
     [](X x, A a) { return a[1] - scaled(x, a.number(2)); }, "(3) (3) 3"},
    {"x.div.rounding_mode(other, rounding_mode:trunc|floor=None)",
     "x / other, rounded toward 0 or toward minus infinity.", promoted, rounded_quotient,
     "(5) (5) trunc; (3) (3) floor"},
    {"x.true_divide(other)", "x / other", floats, [](X x, A a) { return x / a[1]; }, "(3) (3)"},
    {"x.fmod(other)", "The remainder that has the sign of x.", promoted, truncated_remainder,
     "(2,3) (3); 9(4) -4",
     {[](X g, X, X) { return g; }, [](X g, X x, X y) { return -g * trunc(x / y); }}},
    {"x.addcmul(tensor1, tensor2, value:number=1)", "x + value * tensor1 * tensor2", promoted,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(3)) * a[2]; }, "(3) (3) (2,1) 0.5"},
    {"x.addcdiv(tensor1, tensor2, value:number=1)", "x + value * tensor1 / tensor2", floats,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(3)) / a[2]; }, "(3) (3) (2,1) 0.5"},
    {"x.lerp(end, weight)", "x + weight * (end - x)", floats, interpolated, "(4) (4) u(4)"},
    {"x.square()", "x * x", promoted,
     [](X x, A) { return x.dtype() == DType::bool_ ? to(x, DType::int64) : x * x; }, "(5)"},
    {"x.reciprocal()", "1 / x", floats, [](X x, A) { return 1 / x; }, "(5)"},
    {"x.exp2()", "2 to the power x.", floats, [](X x, A) { return pow(2, x); }, "(5)"},
    {"x.deg2rad()", "Degrees in radians.", floats,
     [](X x, A) { return x * (std::numbers::pi / 180); }, "(3)"},
    {"x.rad2deg()", "Radians in degrees.", floats,
     [](X x, A) { return x * (180 / std::numbers::pi); }, "(3)"},
    {"x.round.decimals(decimals:integer)", "Rounds to a multiple of 10 ** -decimals.", promoted,
     round_to_decimals, "(5) 1"},
    {"x.frac()", "x - trunc(x)", floats, [](X x, A) { return x - trunc(x); }, "(5)"},
    {"x.sign()", "-1, 0 or 1. NaN gives 0.", promoted,
     [](X x, A a) {
       check_kind(a.name, x.dtype(), kOrdered);
       return x.dtype() == DType::bool_ ? x : sign_of(x);
     }, "(5)", {no_slope}},
    {"x.conj()", "The complex conjugate, as a copy.", copied,
     [](X x, A) { return conjugate(x); }, "(3)", {[](X g, X, X) { return conjugate(g); }}},
    {"x.logit(eps:real=None)", "log(x / (1 - x)), with x held between eps and 1 - eps.", floats,
     log_odds, "u(5) 0.3"},
    {"x.logaddexp(other)", "log(exp(x) + exp(other)), without overflow.", floats, log_of_sum,
     "(2,3) (3)",
     {[](X g, X x, X y) { return g * sigmoid(x - y); },
      [](X g, X x, X y) { return g * sigmoid(y - x); }}},
    {"x.xlogy(other)", "x * log(other), and 0 where x is 0.", floats,
     [](X x, A a) { return where((x == 0) & (a[1] == a[1]), 0, x * log(a[1])); }, "(2,3) +(3)",
     {[](X g, X x, X y) { return where((x == 0) & (y <= 0), 0, xlogy(g, y)); },
      [](X g, X x, X y) { return g * x / y; }}},
    {"x.fmax(other)", "The larger; it ignores NaN.", promoted,
     [](X x, A a) { return where((x >= a[1]) | isnan(a[1]), x, a[1]); }, "(4) (4)"},
    {"x.fmin(other)", "The smaller; it ignores NaN.", promoted,
     [](X x, A a) { return where((x <= a[1]) | isnan(a[1]), x, a[1]); }, "(4) (4)"},
    {"x.clamp_min(min)", "clamp() with a lower bound.", promoted,
     [](X x, A a) { return clamp(x, a[1], OpArg()); }, "(4) (4)"},
    {"x.clamp_max(max)", "clamp() with an upper bound.", promoted,
     [](X x, A a) { return clamp(x, OpArg(), a[1]); }, "(4) 0.1"},
    {"x.masked_fill(mask:ids, value:operand)", "`value` where the mask holds, and else x.", copied,
     filled_under_mask, "(2,3) ?(3) -7; (4) ?(4) ()"},
    {"x.nan_to_num(nan:real=None, posinf:real=None, neginf:real=None)",
     "Replaces NaN and the infinities, by default with 0 and the dtype's limits.", copied,
     without_nan, "(3)"},
    {"x.isnan()", "Whether x is NaN.", copied, [](X x, A) { return ne(x, x); }, "(3)"},
    {"x.isinf()", "Whether x is infinite.", copied,
     [](X x, A) {
       if (is_complex(x.dtype())) return isinf(real(x)) | isinf(imag(x));
       return (is_inexact(x) ? abs(x) : x) == HUGE_VAL;
     }, "(3)"},
    {"x.isfinite()", "Whether x is neither infinite nor NaN.", copied,
     [](X x, A) { return x * 0 == 0; }, "(3)"},
    {"x.isposinf()", "Whether x is plus infinity.", copied,
     [](X x, A) { return x >= HUGE_VAL; }, "(3)"},
    {"x.isneginf()", "Whether x is minus infinity.", copied,
     [](X x, A) { return x <= -HUGE_VAL; }, "(3)"},
    {"x.signbit()", "Whether x has a minus sign, as -0.0 has.", copied,
     [](X x, A) { return (is_inexact(x) ? copysign(1, x) : x) < 0; }, "(3)"},
    {"x.isclose(other, rtol:real=1e-5, atol:real=1e-8, equal_nan:flag=False)",
     "Whether abs(x - other) <= atol + rtol * abs(other).", promoted, are_close, "(5) (5) 0.9"},

    {"x.gelu.approximate(approximate:none|tanh)", "GELU, exact or by the formula with tanh.",
     promoted, gelu_with, "(5) tanh"},
    {"elu(x, alpha:real=1.0)", "x where it is positive, and else alpha * expm1(x).", floats,
     [](X x, A a) { return exponential_unit(x, a.real(1), 1); }, "(5) 0.5"},
    {"celu(x, alpha:real=1.0)", "x where it is positive, and else alpha * expm1(x / alpha).",
     floats,
     [](X x, A a) {
       if (a.real(1) == 0) fail<ValueError>(a.name, "alpha must not be 0");
       return exponential_unit(x, a.real(1), 1 / a.real(1));
     }, "(5) 0.5"},
    {"selu(x)", "The ELU that is scaled to normalize itself.", floats,
     [](X x, A) { return 1.0507009873554805 * exponential_unit(x, 1.6732632423543772, 1); }, "(5)"},
    {"leaky_relu(x, negative_slope:real=0.01)", "x, times the slope where it is not positive.",
     floats, [](X x, A a) { return where(x > 0, x, x * a.real(1)); }, "(5) 0.2"},
    {"hardtanh(x, min_val:real=-1.0, max_val:real=1.0)", "x, held between the bounds.", promoted,
     hard_tanh, "(5)"},
    {"relu6(x)", "x, held between 0 and 6.", promoted,
     [](X x, A) { return held_between(x, 0, 6); }, "(5)"},
    {"hardsigmoid(x)", "relu6(x + 3) / 6", floats,
     [](X x, A) { return held_between(x + 3, 0, 6) / 6; }, "(5)"},
    {"hardswish(x)", "x * hardsigmoid(x)", floats,
     [](X x, A) { return x * nn::hardsigmoid(x); }, "(5)"},
    {"softplus(x, beta:real=1.0, threshold:real=20.0)",
     "log(1 + exp(beta * x)) / beta, and x where beta * x is over the threshold.", floats,
     soft_plus, "(5) 2 1"},
    {"softsign(x)", "x / (1 + abs(x))", floats, [](X x, A) { return x / (1 + abs(x)); }, "(5)"},
    {"logsigmoid(x)", "log(sigmoid(x)), without underflow.", floats,
     [](X x, A) { return 0 - logaddexp(-x, 0); }, "(5)"},
    {"mish(x)", "x * tanh(softplus(x))", floats,
     [](X x, A) { return x * tanh(logaddexp(x, 0)); }, "(5)"},
});
// clang-format on

[[maybe_unused]] const bool has_pointwise = define_rows(kPointwiseRows, true);

}  // namespace
}  // namespace stridemesh::detail::derived
