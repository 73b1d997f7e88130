// Each elementwise op, in each of its forms, over random views and layouts against plain doubles.

#include <cmath>
#include <string>

#include <stridemesh/kernels/element_op.h>

#include "operands.h"

namespace stridemesh::test {
namespace {

using Arguments = std::vector<OpArg>;
using detail::ElementOp;

enum class Gives : std::uint8_t { promoted, floats, bools };

struct ElementCase {
  struct {
    const char* name;
    ElementOp op;
    bool on_truth;
  } spec;
  Gives gives;
  double (*oracle)(double a, double b, double c);
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double truth_of(bool holds) { return holds ? 1 : 0; }
std::int64_t whole(double x) { return static_cast<std::int64_t>(x); }

#define ELEMENT_CASE_AS(name, op, on_truth, gives, expression)                         \
  ElementCase {                                                                        \
    {#name, ElementOp::op, on_truth}, Gives::gives,                                    \
        [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
          return static_cast<double>(expression);                                      \
        }                                                                              \
  }
#define ELEMENT_CASE(op, gives, expression) ELEMENT_CASE_AS(op, op, false, gives, expression)

const std::array kElementCases{
    ELEMENT_CASE(add, promoted, a + b),
    ELEMENT_CASE(add, promoted, a + b),
    ELEMENT_CASE(sub, promoted, a - b),
    ELEMENT_CASE(mul, promoted, (a * b)),
    ELEMENT_CASE(div, floats, a / b),
    ELEMENT_CASE(floor_divide, promoted, std::floor(a / b)),
    ELEMENT_CASE(remainder, promoted, a - b * std::floor(a / b)),
    ELEMENT_CASE(pow, promoted, std::pow(a, b)),
    ELEMENT_CASE(neg, promoted, -a),
    ELEMENT_CASE(abs, promoted, std::abs(a)),
    ELEMENT_CASE(exp, floats, std::exp(a)),
    ELEMENT_CASE(log, floats, std::log(a)),
    ELEMENT_CASE(sqrt, floats, std::sqrt(a)),
    ELEMENT_CASE(rsqrt, floats, 1 / std::sqrt(a)),
    ELEMENT_CASE(tanh, floats, std::tanh(a)),
    ELEMENT_CASE(sigmoid, floats, logistic(a)),
    ELEMENT_CASE(relu, promoted, std::max(a, 0.0)),
    ELEMENT_CASE(gelu, promoted, (a * std::erfc(-a / std::sqrt(2.0)) / 2)),
    ELEMENT_CASE(silu, promoted, (a * logistic(a))),
    ELEMENT_CASE(minimum, promoted, std::min(a, b)),
    ELEMENT_CASE(maximum, promoted, std::max(a, b)),
    ELEMENT_CASE(clamp, promoted, std::min(std::max(a, b), c)),
    ELEMENT_CASE(where, promoted, a != 0 ? b : c),
    ELEMENT_CASE(eq, bools, a == b),
    ELEMENT_CASE(ne, bools, a != b),
    ELEMENT_CASE(lt, bools, a < b),
    ELEMENT_CASE(le, bools, a <= b),
    ELEMENT_CASE(gt, bools, a > b),
    ELEMENT_CASE(ge, bools, a >= b),
    ELEMENT_CASE(bitwise_and, promoted, (whole(a) & whole(b))),
    ELEMENT_CASE(bitwise_or, promoted, whole(a) | whole(b)),
    ELEMENT_CASE(bitwise_xor, promoted, whole(a) ^ whole(b)),
    ELEMENT_CASE(bitwise_not, promoted, ~whole(a)),
    ELEMENT_CASE_AS(logical_and, bitwise_and, true, bools, truth_of(a != 0 && b != 0)),
    ELEMENT_CASE_AS(logical_or, bitwise_or, true, bools, truth_of(a != 0 || b != 0)),
    ELEMENT_CASE_AS(logical_xor, bitwise_xor, true, bools, truth_of((a != 0) != (b != 0))),
    ELEMENT_CASE_AS(logical_not, bitwise_not, true, bools, truth_of(a == 0)),
};

/// A dtype for the op. All operands have it, but that int8 may stand beside it.
DType dtype_for(const ElementCase& op, Random& random) {
  constexpr std::array kDTypes{DType::int16,   DType::int64,   DType::float16, DType::bfloat16,
                               DType::float32, DType::float32, DType::float64};
  for (;;) {
    const DType dtype = kDTypes.at(random.between(0, kDTypes.size() - 1));
    if (op.gives != Gives::promoted || (info_of(op.spec.op).kinds & detail::kind_of(dtype)) != 0) {
      return dtype;
    }
  }
}

void check_an_elementwise_op(const Context& ctx, Random& random) {
  const ElementCase& op = kElementCases.at(random.between(0, kElementCases.size() - 1));
  const ElementOp kind = op.spec.op;
  const DType dtype = dtype_for(op, random);
  DType result = op.gives == Gives::bools ? DType::bool_ : dtype;
  if (op.gives == Gives::floats && is_integer(dtype)) result = DType::float32;
  Sampler sampler(ctx, random);
  const Ints shape = random_shape(random);

  // The operand that `main` names has the full shape and the dtype.
  const int count = info_of(kind).inputs;
  const int main = random.between(kind == ElementOp::where ? 1 : 0, count - 1);
  const bool divides = kind == ElementOp::div || kind == ElementOp::floor_divide ||
                       kind == ElementOp::remainder || kind == ElementOp::pow;
  const Sample leader = sampler.draw(shape, dtype, divides && main == 1 ? 1 : -4);
  std::vector<Sample> samples;
  std::vector<DenseTensor> unsharded;
  samples.reserve(count);
  unsharded.reserve(count);
  Arguments arguments;
  std::string trace = detail::concat(op.spec.name, " of ");
  for (int i = 0; i < count; ++i) {
    DType own = random.one_in(4) ? DType::int8 : dtype;
    if (kind == ElementOp::where && i == 0) own = DType::bool_;
    const Ints own_shape = sampler.narrower(shape);
    if (i == main) {
      samples.push_back(leader);
    } else {
      samples.push_back(divides && i == 1 ? sampler.draw(own_shape, own, 1)
                                          : sampler.draw_beside(leader, own_shape, own));
    }
    Sample& sample = samples.back();
    const int form = i == main || own == DType::bool_ ? 0 : random.between(0, 4);
    if (form == 3) {
      const int number = random.between(1, 3);
      sample.array = {{}, {static_cast<double>(number)}};
      arguments.emplace_back(number);
    } else if (form == 4) {
      unsharded.push_back(to(from_vector(sample.array.values, own_shape), own));
      arguments.emplace_back(unsharded.back());
    } else {
      arguments.emplace_back(sample.tensor);
    }
    trace += detail::concat("\n  form ", form, ": ", sample.tensor);
  }
  // A 0-d leader counts only by its kind beside an operand with dims, but then there is none.
  const Array expected = Array::of(shape, [&](const Ints& index) {
    const auto at = [&](int i) { return i < count ? samples[i].array.at(index) : 0; };
    return op.oracle(at(0), at(1), at(2));
  });

  std::optional<DistTensor> out;
  if (random.one_in(3)) out = sampler.draw_beside(leader, shape, result).tensor;
  if (result == dtype && random.one_in(3)) out = leader.tensor;
  SCOPED_TRACE(out ? detail::concat(trace, "\n  into ", *out) : trace);
  std::vector<AnyTensor> outputs;
  if (out) outputs.emplace_back(*out);
  const auto got =
      dispatch({find_op(op.spec.name), op.spec.name, arguments, outputs})[0].as<DistTensor>();
  expect_close(out.value_or(got), expected, result);
}

TEST(ComputeProperty, ElementwiseOpsMatchPlainLoops) {
  for_each_seed(640, check_an_elementwise_op);
}

}  // namespace
}  // namespace stridemesh::test
