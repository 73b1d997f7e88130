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
    {"x.add.alpha(other, alpha:number=1)",
     "alpha: A factor for `other`.",
     promoted,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(2)); }, "(2,3) (3) -2.5"},
    {"x.sub.alpha(other, alpha:number=1)",
     "alpha: A factor for `other`.",
     promoted,
     [](X x, A a) { return x - scaled(a.tensor(1), a.number(2)); }, "(3) (3) 3"},
    {"rsub(x, other, alpha:number=1)", R"(
Returns `other - alpha * x`, element by element.
alpha: The factor of `x`.
TypeError: The operands promote to bool.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.rsub(x, 10).numpy()
array([11., 10.,  8.]))",
     promoted,
     [](X x, A a) { return a[1] - scaled(x, a.number(2)); }, "(3) (3) 3"},
    {"x.div.rounding_mode(other, rounding_mode:trunc|floor=None)", R"(
rounding_mode: 'trunc' rounds the quotient toward 0, and 'floor' toward minus infinity. Both
  keep an integer dtype.)",
     promoted, rounded_quotient,
     "(5) (5) trunc; (3) (3) floor"},
    {"x.true_divide(other)", R"(
Returns `x / other`, as `div()` does without a rounding mode. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.true_divide(x, 2).numpy()
array([-0.5,  0. ,  1. ]))",
     floats, [](X x, A a) { return x / a[1]; }, "(3) (3)"},
    {"x.fmod(other)", R"(
Returns the remainder of `x / other` that has the sign of `x`, as in C.
TypeError: The operands promote to bool or complex numbers.
>>> x = np.array([-7.0, 7.0])
>>> sm.fmod(x, 3).numpy()
array([-1.,  1.]))",
     promoted, truncated_remainder,
     "(2,3) (3); 9(4) -4",
     {[](X g, X, X) { return g; }, [](X g, X x, X y) { return -g * trunc(x / y); }}},
    {"x.addcmul(tensor1, tensor2, value:number=1)", R"(
Returns `x + value * tensor1 * tensor2`, element by element.
value: The factor of the product.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.addcmul(x, [1.0, 2.0, 3.0], 10, value=0.5).numpy()
array([ 4., 10., 17.]))",
     promoted,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(3)) * a[2]; }, "(3) (3) (2,1) 0.5"},
    {"x.addcdiv(tensor1, tensor2, value:number=1)", R"(
Returns `x + value * tensor1 / tensor2`, element by element. Integers give float32.
value: The factor of the quotient.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.addcdiv(x, [1.0, 2.0, 3.0], 10, value=0.5).numpy()
array([-0.95,  0.1 ,  2.15]))",
     floats,
     [](X x, A a) { return x + scaled(a.tensor(1), a.number(3)) / a[2]; }, "(3) (3) (2,1) 0.5"},
    {"x.lerp(end, weight)", R"(
Interpolates linearly: `x + weight * (end - x)`. It is exact at the weights 0 and 1. Integers
give float32.
end: The value at the weight 1, a tensor or a number.
weight: How far to go from `x` toward `end`, a tensor or a number.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.lerp(x, 10, 0.5).numpy()
array([4.5, 5. , 6. ]))",
     floats, interpolated, "(4) (4) u(4)"},
    {"x.square()", R"(
Returns `x * x`, element by element.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.square(x).numpy()
array([1., 0., 4.]))",
     promoted,
     [](X x, A) { return x.dtype() == DType::bool_ ? to(x, DType::int64) : x * x; }, "(5)"},
    {"x.reciprocal()", R"(
Returns `1 / x`, element by element. Integers give float32.
>>> x = np.array([1.0, 4.0])
>>> sm.reciprocal(x).numpy()
array([1.  , 0.25]))",
     floats, [](X x, A) { return 1 / x; }, "(5)"},
    {"x.exp2()", R"(
Returns 2 to the power of each element. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.exp2(x).numpy()
array([0.5, 1. , 4. ]))",
     floats, [](X x, A) { return pow(2, x); }, "(5)"},
    {"x.deg2rad()", R"(
Converts each element from degrees to radians. Integers give float32.
>>> x = np.array([0.0, 180.0])
>>> sm.deg2rad(x).numpy()
array([0.        , 3.14159265]))",
     floats,
     [](X x, A) { return x * (std::numbers::pi / 180); }, "(3)"},
    {"x.rad2deg()", R"(
Converts each element from radians to degrees. Integers give float32.
>>> x = np.array([0.0, np.pi])
>>> sm.rad2deg(x).numpy()
array([  0., 180.]))",
     floats,
     [](X x, A) { return x * (180 / std::numbers::pi); }, "(3)"},
    {"x.round.decimals(decimals:integer)",
     "decimals: Rounds to a multiple of `10 ** -decimals` instead.",
     promoted,
     round_to_decimals, "(5) 1"},
    {"x.frac()", R"(
Returns the fractional part of each element, `x - trunc(x)`. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.5, 0.5, 2.7])
>>> sm.frac(x).numpy()
array([-0.5,  0.5,  0.7]))",
     floats, [](X x, A) { return x - trunc(x); }, "(5)"},
    {"x.sign()", R"(
Returns -1, 0 or 1 by the sign of each element. NaN gives 0.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.sign(x).numpy()
array([-1.,  0.,  1.]))",
     promoted,
     [](X x, A a) {
       check_kind(a.name, x.dtype(), kOrdered);
       return x.dtype() == DType::bool_ ? x : sign_of(x);
     }, "(5)", {no_slope}},
    {"x.conj()", R"(
Returns the complex conjugate of each element. Unlike PyTorch's, it is a copy.
>>> x = np.array([1 + 2j, -3j])
>>> sm.conj(x).numpy()
array([ 1.-2.j, -0.+3.j]))",
     copied,
     [](X x, A) { return conjugate(x); }, "(3)", {[](X g, X, X) { return conjugate(g); }}},
    {"x.logit(eps:real=None)", R"(
Returns the log-odds `log(x / (1 - x))`, which is the inverse of `sigmoid()`. Integers give
float32.
eps: If given, `x` is first limited to the range from `eps` to `1 - eps`.
>>> x = np.array([0.25, 0.5])
>>> sm.logit(x).numpy()
array([-1.09861229,  0.        ]))",
     floats,
     log_odds, "u(5) 0.3"},
    {"x.logaddexp(other)", R"(
Returns `log(exp(x) + exp(other))`, without overflow. Integers give float32.
TypeError: The operands promote to complex numbers.
>>> x = np.array([0.0, 1000.0])
>>> sm.logaddexp(x, 0).numpy()
array([6.93147181e-01, 1.00000000e+03]))",
     floats, log_of_sum,
     "(2,3) (3)",
     {[](X g, X x, X y) { return g * sigmoid(x - y); },
      [](X g, X x, X y) { return g * sigmoid(y - x); }}},
    {"x.xlogy(other)", R"(
Returns `x * log(other)`, and 0 where `x` is 0, unless `other` is NaN there. Integers give
float32.
>>> x = np.array([0.0, 2.0])
>>> sm.xlogy(x, [0.0, 3.0]).numpy()
array([0.        , 2.19722458]))",
     floats,
     [](X x, A a) { return where((x == 0) & (a[1] == a[1]), 0, x * log(a[1])); }, "(2,3) +(3)",
     {[](X g, X x, X y) { return where((x == 0) & (y <= 0), 0, xlogy(g, y)); },
      [](X g, X x, X y) { return g * x / y; }}},
    {"x.fmax(other)", R"(
Returns the larger of each pair of elements. If one is NaN, it returns the other.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 2.0, np.nan])
>>> sm.fmax(x, 0).numpy()
array([0., 2., 0.]))",
     promoted,
     [](X x, A a) { return where((x >= a[1]) | isnan(a[1]), x, a[1]); }, "(4) (4)"},
    {"x.fmin(other)", R"(
Returns the smaller of each pair of elements. If one is NaN, it returns the other.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 2.0, np.nan])
>>> sm.fmin(x, 0).numpy()
array([-1.,  0.,  0.]))",
     promoted,
     [](X x, A a) { return where((x <= a[1]) | isnan(a[1]), x, a[1]); }, "(4) (4)"},
    {"x.clamp_min(min)", R"(
Raises each element that is below a bound to that bound.
min: The lower bound, a tensor or a number.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.clamp_min(x, 0.5).numpy()
array([0.5, 0.5, 2. ]))",
     promoted,
     [](X x, A a) { return clamp(x, a[1], OpArg()); }, "(4) (4)"},
    {"x.clamp_max(max)", R"(
Lowers each element that is above a bound to that bound.
max: The upper bound, a tensor or a number.
TypeError: The operands promote to complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.clamp_max(x, 0.5).numpy()
array([-1. ,  0. ,  0.5]))",
     promoted,
     [](X x, A a) { return clamp(x, OpArg(), a[1]); }, "(4) 0.1"},
    {"x.masked_fill(mask:ids, value:operand)", R"(
Returns `x` with `value` in the places where a mask is true.
x: The input tensor.
mask: A tensor of bool that broadcasts against `x`.
value: A number or a tensor with no dims. It is cast to the dtype of `x`.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.masked_fill(x, [True, False, True], 9).numpy()
array([9., 0., 9.]))",
     copied,
     filled_under_mask, "(2,3) ?(3) -7; (4) ?(4) ()"},
    {"x.nan_to_num(nan:real=None, posinf:real=None, neginf:real=None)", R"(
Replaces NaN and the infinities with finite numbers.
nan: The value for NaN, by default 0.
posinf: The value for plus infinity, by default the dtype's largest.
neginf: The value for minus infinity, by default the dtype's lowest.
TypeError: `x` holds complex numbers.
>>> x = np.array([np.nan, np.inf, 1.0])
>>> sm.nan_to_num(x, posinf=9).numpy()
array([0., 9., 1.]))",
     copied,
     without_nan, "(3)"},
    {"x.isnan()", R"(
Returns whether each element is NaN, as a tensor of bool.
>>> x = np.array([1.0, np.nan, np.inf, -np.inf])
>>> sm.isnan(x).numpy()
array([False,  True, False, False]))",
     copied, [](X x, A) { return ne(x, x); }, "(3)"},
    {"x.isinf()", R"(
Returns whether each element is infinite, as a tensor of bool.
>>> x = np.array([1.0, np.nan, np.inf, -np.inf])
>>> sm.isinf(x).numpy()
array([False, False,  True,  True]))",
     copied,
     [](X x, A) {
       if (is_complex(x.dtype())) return isinf(real(x)) | isinf(imag(x));
       return (is_inexact(x) ? abs(x) : x) == HUGE_VAL;
     }, "(3)"},
    {"x.isfinite()", R"(
Returns whether each element is neither infinite nor NaN, as a tensor of bool.
>>> x = np.array([1.0, np.nan, np.inf, -np.inf])
>>> sm.isfinite(x).numpy()
array([ True, False, False, False]))",
     copied,
     [](X x, A) { return x * 0 == 0; }, "(3)"},
    {"x.isposinf()", R"(
Returns whether each element is plus infinity, as a tensor of bool.
TypeError: `x` holds complex numbers.
>>> x = np.array([1.0, np.nan, np.inf, -np.inf])
>>> sm.isposinf(x).numpy()
array([False, False,  True, False]))",
     copied,
     [](X x, A) { return x >= HUGE_VAL; }, "(3)"},
    {"x.isneginf()", R"(
Returns whether each element is minus infinity, as a tensor of bool.
TypeError: `x` holds complex numbers.
>>> x = np.array([1.0, np.nan, np.inf, -np.inf])
>>> sm.isneginf(x).numpy()
array([False, False, False,  True]))",
     copied,
     [](X x, A) { return x <= -HUGE_VAL; }, "(3)"},
    {"x.signbit()", R"(
Returns whether each element has a minus sign, as -0.0 has.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, -0.0, 0.0])
>>> sm.signbit(x).numpy()
array([ True,  True, False]))",
     copied,
     [](X x, A) { return (is_inexact(x) ? copysign(1, x) : x) < 0; }, "(3)"},
    {"x.isclose(other, rtol:real=1e-5, atol:real=1e-8, equal_nan:flag=False)", R"(
Returns whether `abs(x - other) <= atol + rtol * abs(other)`, as a tensor of bool.
rtol: The tolerance relative to `other`.
atol: The absolute tolerance.
equal_nan: Whether two NaNs count as close.
ValueError: A tolerance is negative, or the shapes do not broadcast.
>>> x = np.array([1.0, 1.000001, 1.1])
>>> sm.isclose(x, 1).numpy()
array([ True,  True, False]))",
     promoted, are_close, "(5) (5) 0.9"},

    {"x.gelu.approximate(approximate:none|tanh)", R"(
approximate: 'tanh' uses the approximation with `tanh()`, and 'none' the exact formula.)",
     promoted, gelu_with, "(5) tanh"},
    {"elu(x, alpha:real=1.0)", R"(
Returns `x` where it is positive, and `alpha * expm1(x)` elsewhere. Integers give float32.
alpha: The result tends to `-alpha` for very negative elements.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.elu(x).numpy()
array([-0.63212056,  0.        ,  2.        ]))",
     floats,
     [](X x, A a) { return exponential_unit(x, a.real(1), 1); }, "(5) 0.5"},
    {"celu(x, alpha:real=1.0)", R"(
Returns `x` where it is positive, and `alpha * expm1(x / alpha)` elsewhere. Integers give
float32.
alpha: The result tends to `-alpha` for very negative elements.
ValueError: `alpha` is 0.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.celu(x, 0.5).numpy()
array([-0.43233236,  0.        ,  2.        ]))",
     floats,
     [](X x, A a) {
       if (a.real(1) == 0) fail<ValueError>(a.name, "alpha must not be 0");
       return exponential_unit(x, a.real(1), 1 / a.real(1));
     }, "(5) 0.5"},
    {"selu(x)", R"(
Returns the self-normalizing ELU, about `1.0507 * elu(x, 1.6733)`. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.selu(x).numpy()
array([-1.11133074,  0.        ,  2.10140197]))",
     floats,
     [](X x, A) { return 1.0507009873554805 * exponential_unit(x, 1.6732632423543772, 1); }, "(5)"},
    {"leaky_relu(x, negative_slope:real=0.01)", R"(
Returns `x` where it is positive, and `negative_slope * x` elsewhere. Integers give float32.
negative_slope: The factor of the negative elements.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.leaky_relu(x).numpy()
array([-0.01,  0.  ,  2.  ]))",
     floats, [](X x, A a) { return where(x > 0, x, x * a.real(1)); }, "(5) 0.2"},
    {"hardtanh(x, min_val:real=-1.0, max_val:real=1.0)", R"(
Limits each element to a range. Unlike in `clamp()`, the gradient at a bound is 0.
min_val: The lower bound.
max_val: The upper bound.
ValueError: `min_val` is greater than `max_val`.
TypeError: `x` holds bool or complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.hardtanh(x).numpy()
array([-1.,  0.,  1.]))",
     promoted,
     hard_tanh, "(5)"},
    {"relu6(x)", R"(
Limits each element to the range from 0 to 6.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 2.0, 7.0])
>>> sm.relu6(x).numpy()
array([0., 2., 6.]))",
     promoted,
     [](X x, A) { return held_between(x, 0, 6); }, "(5)"},
    {"hardsigmoid(x)", R"(
Returns `relu6(x + 3) / 6`, a piecewise linear sigmoid. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-4.0, 0.0, 4.0])
>>> sm.hardsigmoid(x).numpy()
array([0. , 0.5, 1. ]))",
     floats,
     [](X x, A) { return held_between(x + 3, 0, 6) / 6; }, "(5)"},
    {"hardswish(x)", R"(
Returns `x * hardsigmoid(x)`, element by element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([0.0, 1.5, 4.0])
>>> sm.hardswish(x).numpy()
array([0.   , 1.125, 4.   ]))",
     floats,
     [](X x, A) { return x * nn::hardsigmoid(x); }, "(5)"},
    {"softplus(x, beta:real=1.0, threshold:real=20.0)", R"(
Returns `log(1 + exp(beta * x)) / beta`, a smooth `relu()`. Integers give float32.
beta: The larger it is, the closer the result is to `relu()`.
threshold: Where `beta * x` is above it, the result is `x` itself.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.softplus(x).numpy()
array([0.31326169, 0.69314718, 2.12692801]))",
     floats,
     soft_plus, "(5) 2 1"},
    {"softsign(x)", R"(
Returns `x / (1 + abs(x))`, element by element. Integers give float32.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.softsign(x).numpy()
array([-0.5       ,  0.        ,  0.66666667]))",
     floats, [](X x, A) { return x / (1 + abs(x)); }, "(5)"},
    {"logsigmoid(x)", R"(
Returns `log(sigmoid(x))`, without underflow for very negative elements. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1000.0, 0.0])
>>> sm.logsigmoid(x).numpy()
array([-1.00000000e+03, -6.93147181e-01]))",
     floats,
     [](X x, A) { return 0 - logaddexp(-x, 0); }, "(5)"},
    {"mish(x)", R"(
Returns `x * tanh(softplus(x))`, element by element. Integers give float32.
TypeError: `x` holds complex numbers.
>>> x = np.array([-1.0, 0.0, 2.0])
>>> sm.mish(x).numpy()
array([-0.30340146,  0.        ,  1.94395896]))",
     floats,
     [](X x, A) { return x * tanh(logaddexp(x, 0)); }, "(5)"},
});
// clang-format on

[[maybe_unused]] const bool has_pointwise = define_rows(kPointwiseRows, true);

}  // namespace
}  // namespace stridemesh::detail::derived
