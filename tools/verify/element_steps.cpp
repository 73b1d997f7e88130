#include <algorithm>
#include <cmath>
#include <numbers>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/tools/verify/steps.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>

namespace stridemesh::command::cases {
namespace {

using detail::ElementOp;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

/// For an op whose kernel approximates: a result near 0 is allowed the error of one near 1.
Estimate roughly(Number value) { return {value, std::abs(value) + 1}; }

/// The ops that are exact, and whose results are no larger than their operands.
std::optional<Number> chosen(ElementOp op, Number first, Number second, Number third, DType dtype) {
  const double a = first.real();
  const double b = second.real();
  const auto bits = [](double x) { return static_cast<std::int64_t>(x); };
  const bool divides_by_zero = is_integer(dtype) && b == 0;
  switch (op) {
    case ElementOp::floor_divide:
      return divides_by_zero ? 0 : std::floor(a / b);
    case ElementOp::remainder:
      return divides_by_zero ? 0 : a - b * std::floor(a / b);
    case ElementOp::neg:
      return -first;
    case ElementOp::relu:
      return std::max(a, 0.0);
    case ElementOp::minimum:
      return std::min(a, b);
    case ElementOp::maximum:
      return std::max(a, b);
    case ElementOp::clamp:
      return std::min(std::max(a, b), third.real());
    case ElementOp::eq:
      return first == second;
    case ElementOp::ne:
      return first != second;
    case ElementOp::lt:
      return a < b;
    case ElementOp::le:
      return a <= b;
    case ElementOp::gt:
      return a > b;
    case ElementOp::ge:
      return a >= b;
    case ElementOp::bitwise_and:
      return bits(a) & bits(b);
    case ElementOp::bitwise_or:
      return bits(a) | bits(b);
    case ElementOp::bitwise_xor:
      return bits(a) ^ bits(b);
    case ElementOp::bitwise_not:
      return dtype == DType::bool_ ? 1 - a : -1 - a;
    case ElementOp::where:
      return a != 0 ? second : third;
    default:
      return std::nullopt;
  }
}

Estimate calculated(ElementOp op, Number a, Number b, DType dtype) {
  // On the branch cut of a logarithm the sign of a zero decides, and a real logarithm has no value.
  const bool is_on_branch_cut = a.imag() == 0 && a.real() <= 0;
  const Estimate unknown{0, kUnknown};
  switch (op) {
    case ElementOp::add:
      return {a + b, std::abs(a) + std::abs(b)};
    case ElementOp::sub:
      return {a - b, std::abs(a) + std::abs(b)};
    case ElementOp::mul:
      return {a * b, std::abs(a * b)};
    case ElementOp::div:
      return roughly(a / b);
    case ElementOp::pow: {
      if (is_complex(dtype)) return is_on_branch_cut ? unknown : roughly(std::pow(a, b));
      const double power = std::pow(a.real(), b.real());
      return is_integer(dtype) ? Estimate{std::isinf(power) ? 0 : std::trunc(power)}
                               : roughly(power);
    }
    case ElementOp::abs:
      return {std::abs(a), is_complex(dtype) ? std::abs(a) : 0};
    case ElementOp::exp:
      return roughly(std::exp(a));
    case ElementOp::log:
      return is_on_branch_cut ? unknown : roughly(std::log(a));
    case ElementOp::sqrt:
      return is_on_branch_cut ? unknown : roughly(std::sqrt(a));
    case ElementOp::rsqrt:
      return is_on_branch_cut ? unknown : roughly(1.0 / std::sqrt(a));
    case ElementOp::tanh:
      return roughly(std::tanh(a));
    case ElementOp::sigmoid:
      return roughly(1.0 / (1.0 + std::exp(-a)));
    case ElementOp::gelu:
      return roughly(a * normal_cdf(a.real()));
    default:
      return roughly(a * logistic(a.real()));
  }
}

/// A call of an elementwise op, as it is drawn.
struct ElementDraw {
  ElementOp op;
  bool on_truth;
  std::vector<Variable> inputs;
  std::optional<Scalar> number;  ///< The last operand, if that is no tensor.
  Shape shape;
  DType dtype;  ///< That it computes in.

  std::string name() const {
    const std::string_view own = detail::info_of(op).name;
    return on_truth ? detail::concat("logical", own.substr(own.find('_'))) : std::string(own);
  }

  Expected expected(const Case& c) const {
    std::vector<std::vector<Number>> columns;
    for (const Variable& x : inputs) {
      columns.push_back(
          numbers_of(broadcast_to(on_truth ? cast_of(x.model, dtype) : x.model, shape)));
    }
    columns.resize(3, std::vector(count_of(shape), number ? number->to<Number>() : 0));
    Estimates results;
    for (std::size_t i = 0; i < columns[0].size(); ++i) {
      const std::optional<Number> exact =
          chosen(op, columns[0][i], columns[1][i], columns[2][i], dtype);
      results.push_back(exact ? Estimate{*exact}
                              : calculated(op, columns[0][i], columns[1][i], dtype));
    }
    return c.estimated(shape, detail::result_of(op, dtype), results,
                       op <= ElementOp::mul ? Rounding::of_sums : Rounding::of_any);
  }
};

ElementDraw draw_element_call(Case& c, bool in_place) {
  const auto op = static_cast<ElementOp>(
      c.random.one_in(4) ? c.random.below(3)
                         : c.random.between(0, static_cast<int>(ElementOp::where)));
  const detail::ElementOpInfo& info = detail::info_of(op);
  const bool on_truth = info.name.starts_with("bitwise") && c.random.one_in(2);
  const bool widens = info.kinds == detail::kInexact && c.random.one_in(4);
  const detail::Kinds kinds = on_truth || widens ? detail::kAllKinds : info.kinds;

  const Variable x = c.operand({.kinds = kinds, .writable = in_place});
  ElementDraw draw{op, on_truth, {x}, std::nullopt, x.shape(), x.dtype()};
  for (int i = 1; i < info.inputs; ++i) {
    Wish wish{.shape = c.draw_narrower(x.shape()), .dtype = x.dtype(), .mesh = x.tensor.mesh()};
    if (op == ElementOp::where && i == 1) {
      wish.dtype = DType::bool_;
      draw.inputs.insert(draw.inputs.begin(), c.operand(wish));
    } else if (i + 1 == info.inputs && !on_truth && c.random.one_in(4)) {
      const Scalar number = c.draw_number(x.dtype());
      // An integer may not be divided by the number 0, nor raised to a negative one.
      const bool is_refused = is_integer(x.dtype()) && number.to<double>() <= 0;
      draw.number = is_refused ? Scalar(3) : number;
    } else {
      if (!in_place && !wish.shape->empty() && c.random.one_in(4)) wish.dtype = c.draw_dtype(kinds);
      draw.inputs.push_back(c.operand(wish));
      draw.dtype = promote_types(draw.dtype, *wish.dtype);
    }
  }
  if (!in_place && op != ElementOp::where && c.random.one_in(2)) {
    std::swap(draw.inputs.front(), draw.inputs.back());
  }
  if (on_truth) draw.dtype = DType::bool_;
  if (widens && (detail::kind_of(draw.dtype) & detail::kInexact) == 0) draw.dtype = DType::float32;
  return draw;
}

struct UnaryGrad {
  const char* name;
  DistTensor (*run)(const DistTensor& x, const DistTensor& dout);
  double (*slope)(double x);
};

constexpr auto kUnaryGrads = std::to_array<UnaryGrad>({
    {"neg_grad", neg_grad, [](double /*x*/) { return -1.0; }},
    {"exp_grad", exp_grad, [](double x) { return std::exp(x); }},
    {"log_grad", log_grad, [](double x) { return 1 / x; }},
    {"sqrt_grad", sqrt_grad, [](double x) { return 0.5 / std::sqrt(x); }},
    {"tanh_grad", tanh_grad, [](double x) { return std::pow(std::cosh(x), -2); }},
    {"sigmoid_grad", sigmoid_grad, [](double x) { return logistic(x) * logistic(-x); }},
    {"relu_grad", relu_grad, [](double x) { return x > 0 ? 1.0 : 0.0; }},
    {"silu_grad", silu_grad, [](double x) { return logistic(x) * (1 + x * logistic(-x)); }},
    {"gelu_grad", gelu_grad,
     [](double x) {
       return normal_cdf(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
     }},
});

struct BinaryGrad {
  const char* name;
  std::pair<DistTensor, DistTensor> (*run)(const DistTensor& a, const DistTensor& dout,
                                           const DistTensor& b);
  std::pair<double, double> (*slopes)(double a, double b);
};

constexpr auto kBinaryGrads = std::to_array<BinaryGrad>({
    {"add_grad", add_grad, [](double /*a*/, double /*b*/) { return std::pair(1.0, 1.0); }},
    {"sub_grad", sub_grad, [](double /*a*/, double /*b*/) { return std::pair(1.0, -1.0); }},
    {"mul_grad", mul_grad, [](double a, double b) { return std::pair(b, a); }},
    {"div_grad", div_grad, [](double a, double b) { return std::pair(1 / b, -a / b / b); }},
});

}  // namespace

void element_step(Case& c) {
  const bool wants_in_place = c.random.one_in(4);
  const ElementDraw draw = draw_element_call(c, wants_in_place);
  const Expected expected = draw.expected(c);
  const Variable& first = draw.inputs.front();
  const bool in_place =
      wants_in_place && draw.op != ElementOp::where && first.dtype() == expected.values.dtype;
  std::optional<Variable> out;
  if (in_place) {
    out = first;
  } else if (c.random.one_in(5)) {
    out = c.operand({.shape = draw.shape,
                     .dtype = expected.values.dtype,
                     .mesh = first.tensor.mesh(),
                     .writable = true});
  }

  std::vector<Word> words;
  std::vector<OpArg> operands;
  if (out && !in_place) words.emplace_back(*out);
  for (const Variable& x : draw.inputs) {
    words.emplace_back(x);
    operands.emplace_back(x.tensor);
  }
  if (draw.number) {
    words.emplace_back(*draw.number);
    operands.emplace_back(*draw.number);
  }
  const std::string name = draw.name() + (in_place ? "_" : (out ? "_out" : ""));
  out ? c.state(name, words) : c.define(name, words);
  // All that add(), add_() and add_out() do, without a hundred templates to compile.
  std::vector<AnyTensor> outputs;
  if (out) outputs.emplace_back(out->tensor);
  const auto result = dispatch({find_op(draw.name()), name, operands, outputs})[0].as<DistTensor>();
  if (out) return c.expect_written(*out, expected);
  c.expect(result, expected);
}

void unary_grad_step(Case& c) {
  const UnaryGrad& grad = kUnaryGrads[c.random.below(kUnaryGrads.size())];
  const Variable x = c.operand({.kinds = detail::kFloats});
  const Variable dout = c.operand_like(x, x.shape());
  const std::vector<Number> incoming = numbers_of(dout.model);
  Estimates results;
  for (const Number value : numbers_of(x.model)) {
    const double slope = grad.slope(value.real());
    const double g = incoming[results.size()].real();
    results.push_back({slope * g, (std::abs(slope) + 1) * std::abs(g)});
  }
  c.define(grad.name, {x, dout});
  c.check(grad.run(x.tensor, dout.tensor),
          c.estimated(x.shape(), x.dtype(), results, Rounding::of_any));
}

void binary_grad_step(Case& c) {
  const BinaryGrad& grad = kBinaryGrads[c.random.below(kBinaryGrads.size())];
  const Variable dout = c.operand({.kinds = detail::kFloats});
  Variable a = c.operand_like(dout, dout.shape());
  Variable b = c.operand_like(dout, c.draw_narrower(dout.shape()));
  if (c.random.one_in(2)) std::swap(a, b);

  const Positions in_a = broadcast_positions(a.shape(), dout.shape());
  const Positions in_b = broadcast_positions(b.shape(), dout.shape());
  const std::vector<Number> left = numbers_of(a.model);
  const std::vector<Number> right = numbers_of(b.model);
  const std::vector<Number> incoming = numbers_of(dout.model);
  Estimates da(left.size());
  Estimates db(right.size());
  for (std::size_t i = 0; i < incoming.size(); ++i) {
    const auto [by_a, by_b] = grad.slopes(left[in_a[i]].real(), right[in_b[i]].real());
    da[in_a[i]].add(by_a * incoming[i].real());
    db[in_b[i]].add(by_b * incoming[i].real());
  }
  c.define(grad.name, {a, dout, b});
  const auto grads = grad.run(a.tensor, dout.tensor, b.tensor);
  c.check(grads.first, c.estimated(a.shape(), a.dtype(), da, Rounding::of_any));
  c.check(grads.second, c.estimated(b.shape(), b.dtype(), db, Rounding::of_any));
}

}  // namespace stridemesh::command::cases
