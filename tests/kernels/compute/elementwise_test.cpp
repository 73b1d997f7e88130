// The elementwise kernels against textbook formulas in more precision.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include <stridemesh/kernels/reduce_op.h>
#include <stridemesh/transform/call_kernel.h>

#include "kernels/compute/numbers.h"
#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using detail::ElementOp;
using Operands = std::array<Number, 3>;

constexpr Real kInf = std::numeric_limits<Real>::infinity();
constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

class ElementKernels : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(ElementKernels);

// clang-format off
Real real_oracle(ElementOp op, Real a, Real b, Real c) {
  using enum ElementOp;
  const auto logistic = [](Real x) { return 1 / (1 + std::exp(-x)); };
  const auto cdf = [](Real x) { return std::erfc(-x / std::sqrt(2.L)) / 2; };
  const auto bell = [](Real x) { return std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi_v<Real>); };
  const Real bounded = std::clamp(a, -2000.L, 2000.L);  // Beyond that, limits are reached.
  const bool has_nan = std::isnan(a) || std::isnan(b) || std::isnan(c);
  switch (op) {
    case add: return a + b;
    case sub: return a - b;
    case mul: return a * b;
    case div: return a / b;
    case floor_divide:
      if (std::isinf(a) && b != 0) return kNan;
      return a / b == 0 && a * b < 0 ? -1 : std::floor(a / b);
    case remainder: return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0);
    case pow: return std::pow(a, b);
    case neg: return -a;
    case abs: return std::abs(a);
    case exp: return std::exp(a);
    case log: return std::log(a);
    case sqrt: return std::sqrt(a);
    case rsqrt: return 1 / std::sqrt(a);
    case tanh: return std::tanh(a);
    case sigmoid: return logistic(a);
    case relu: return a < 0 ? 0 : a;
    case gelu: return (a > 0 ? a : bounded) * cdf(bounded);
    case silu: return (a > 0 ? a : bounded) * logistic(bounded);
    case minimum: return has_nan ? kNan : std::min(a, b);
    case maximum: return has_nan ? kNan : std::max(a, b);
    case clamp: return has_nan ? kNan : std::min(std::max(a, b), c);
    case eq: return a == b;
    case ne: return a != b;
    case lt: return a < b;
    case le: return a <= b;
    case gt: return a > b;
    case ge: return a >= b;
    case where: return a != 0 ? b : c;
    case relu_grad: return a <= 0 ? 0 : b;
    case gelu_grad: return b * (cdf(bounded) + bounded * bell(bounded));
    case silu_grad: return b * logistic(bounded) * (1 + bounded * logistic(-bounded));
    default: return kNan;
  }
}

Number complex_oracle(ElementOp op, Number a, Number b, Number c) {
  using enum ElementOp;
  switch (op) {
    case add: return a + b;
    case sub: return a - b;
    case mul: return a * b;
    case div: return a / b;
    case pow:
      if (a == 0.L) return b == 0.L ? 1 : b.real() > 0 ? 0 : kNan;
      return std::exp(b * std::log(a));
    case neg: return -a;
    case abs: return std::abs(a);
    case exp: return std::exp(a);
    case log: return std::log(a);
    case sqrt: return std::sqrt(a);
    case rsqrt: return 1.L / std::sqrt(a);
    case tanh: return std::tanh(a);
    case sigmoid: return 1.L / (1.L + std::exp(-a));
    case eq: return a == b;
    case ne: return a != b;
    default: return a != 0.L ? b : c;
  }
}

/// In 64 bits that wrap.
std::uint64_t integer_oracle(ElementOp op, std::int64_t a, std::int64_t b, std::int64_t c) {
  using enum ElementOp;
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  std::uint64_t result = 1;
  switch (op) {
    case add: return x + y;
    case sub: return x - y;
    case mul: return x * y;
    case floor_divide:
    case remainder:
      if (b == 0) return 0;
      result = b == -1 ? -x : a / b - (static_cast<Real>(a % b) * b < 0 ? 1 : 0);
      return op == floor_divide ? result : x - result * y;
    case pow:
      if (b < 0 && a != 1 && a != -1) return 0;
      for (int bit = 63; bit >= 0; --bit) result *= result * ((y >> bit & 1) != 0 ? x : 1);
      return result;
    case neg: return -x;
    case abs: return a < 0 ? -x : x;
    case bitwise_and: return x & y;
    case bitwise_or: return x | y;
    case bitwise_xor: return x ^ y;
    case bitwise_not: return ~x;
    default: return static_cast<std::int64_t>(real_oracle(op, a, b, c));
  }
}
// clang-format on

/// The error that an op on floats may make before its result is rounded.
Real slack_of(ElementOp op, DType dtype, Real x, Real dout, Real wanted) {
  using enum ElementOp;
  const Real unit = rounding_of(detail::accumulator_of(dtype));
  const Real tiniest = dtype == DType::float64 ? 0x1p-1074L : 0x1p-149L;
  if (op == floor_divide || op == pow || (op >= exp && op <= sigmoid && op != sqrt)) {
    return 5 * unit * std::abs(wanted) + 2 * tiniest;
  }
  if (op != gelu && op != silu && op != gelu_grad && op != silu_grad) return 0;
  const bool is_grad = op == gelu_grad || op == silu_grad;
  const Real factor = is_grad ? std::abs(dout) : 1;
  // A slope is a sum that passes through 0. erfc magnifies the rounding of its argument. A factor
  // that is subnormal has lost bits.
  const Real size = std::abs(wanted) + (is_grad && std::abs(x) < 3 ? factor / 4 : 0);
  const Real magnified = (op == gelu || op == gelu_grad) && x < 0 ? std::min(2 * x * x, 4000.L) : 0;
  return (10 + magnified) * unit * size + (1 + factor) * std::clamp(-x, 1.L, 800.L) * tiniest;
}

bool is_right(ElementOp op, DType dtype, const Operands& in, Number got) {
  using enum ElementOp;
  const DType result = detail::result_of(op, dtype);
  const Real a = in[0].real();
  const Real b = in[1].real();
  const Real c = in[2].real();
  if (is_complex(dtype)) {
    const Number wanted = complex_oracle(op, in[0], in[1], in[2]);
    if (!std::isfinite(std::abs(wanted))) return !std::isfinite(std::abs(got));
    const Real size = std::abs(wanted) + (op == log ? 1 : 0);
    const Real magnified = op == pow || op == sigmoid ? 30 + size * (op == sigmoid ? 4 : 0) : 0;
    return is_near(got, wanted, result, (8 + magnified) * rounding_of(dtype) * size);
  }
  if (!is_floating_point(dtype)) {
    const std::uint64_t wanted = integer_oracle(op, a, b, c);
    if (dtype == DType::bool_ && op == bitwise_not) return got.real() == 1 - a;
    return got == number_of(Scalar(wanted).to(result));
  }
  const Real wanted = real_oracle(op, a, b, c);
  // An infinite dout times a slope that is too small for the dtype has no right answer.
  if (op >= gelu_grad && std::isinf(b) && a < -12) return true;
  const bool zero_has_sign = op <= silu && op != remainder && op != relu;
  if (wanted == 0 && zero_has_sign && std::signbit(wanted) != std::signbit(got.real()))
    return false;
  return is_near(got, wanted, result, slack_of(op, dtype, a, b, wanted));
}

Number random_operand(Random& random, DType dtype) {
  if (dtype == DType::bool_) return random.between(0, 1);
  if (is_complex(dtype)) {
    if (random.one_in(3)) return Number(random.between(-2, 2), random.between(-1, 1));
    return {random_real(random, -4, 4), random_real(random, -4, 4)};
  }
  if (random.one_in(4)) return random.between(-3, 3);
  if (random.one_in(4)) {
    const std::uint64_t bits = random.bits();
    return number_of({dtype, &bits});
  }
  if (is_integer(dtype)) {
    const Real half = std::ldexp(1.L, 8 * element_size(dtype) - 1);
    return random.one_in(4) ? (random.one_in(2) ? -half : half - 1) : random.between(-100, 100);
  }
  constexpr std::array kSpecial{kInf,    -kInf, kNan,    -0.L,   0.5L,     -0.5L, 88.7L,
                                89.L,    -95.L, -103.9L, 1e-40L, -1e-310L, 3e38L, -3e38L,
                                65504.L, -14.L, 709.7L,  -740.L, 1e-20L};
  if (random.one_in(4)) return kSpecial[random.between(0, kSpecial.size() - 1)];
  return random_real(random, -8, 8);
}

/// tensors[0] is the output. An input without storage stands for the next of `numbers`.
testing::AssertionResult computes_right(ElementOp op, Device device,
                                        const std::vector<DenseTensor>& tensors,
                                        const std::vector<Scalar>& numbers = {}) {
  const std::string_view name = detail::info_of(op).name;
  const DenseTensor out = run_kernel(name, device, tensors, numbers)[0];
  const std::vector<Number> got = numbers_of(out);
  std::vector<Operands> inputs(got.size());
  auto number = numbers.begin();
  for (std::size_t k = 1; k < tensors.size(); ++k) {
    const std::vector<Number> values = tensors[k].has_storage()
                                           ? numbers_of(tensors[k])
                                           : std::vector(got.size(), number_of(*number++));
    for (std::size_t i = 0; i < got.size(); ++i) inputs[i][k - 1] = values[i];
  }
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (is_right(op, tensors.back().dtype(), inputs[i], got[i])) continue;
    return testing::AssertionFailure()
           << name << " of " << inputs[i][0] << inputs[i][1] << inputs[i][2] << " gave " << got[i]
           << " at " << i << ", for " << detail::join(tensors);
  }
  return guards_are_intact(out, tensors[0]);
}

DenseTensor number_input(const Dims& shape, DType dtype) {
  return {Storage(), dtype, shape, Dims::filled(shape.ndim(), 0)};
}

testing::AssertionResult random_case_is_right(ElementOp op, DType dtype, Device device,
                                              Random& random) {
  const Dims shape = random_shape(random, random.one_in(16) ? 5000 : 300);
  if (shape.product() == 0) return testing::AssertionSuccess();
  const bool contiguous = random.one_in(4);
  const auto make = [&](DType type, bool is_input) {
    return contiguous ? guarded_output(random, shape, type)
                      : random_tensor(random, shape, type, is_input);
  };
  std::vector tensors{make(detail::result_of(op, dtype), false)};
  std::vector<Scalar> numbers;
  const int inputs = detail::info_of(op).inputs;
  for (int k = 0; k < inputs; ++k) {
    const bool is_condition = op == ElementOp::where && k == 0;
    const DType type = is_condition ? DType::bool_ : dtype;
    if (!is_condition && std::ssize(numbers) + 1 < inputs && random.one_in(4)) {
      numbers.push_back(scalar_of(random_operand(random, type), detail::accumulator_of(type)));
      tensors.push_back(number_input(shape, type));
    } else {
      const bool in_place = type == tensors[0].dtype() && random.one_in(5);
      tensors.push_back(in_place ? DenseTensor(tensors[0]) : make(type, true));
      set_numbers(tensors.back(), [&] { return random_operand(random, type); });
    }
  }
  return computes_right(op, device, tensors, numbers);
}

TEST_P(ElementKernels, ComputeEveryOpAndDTypeInAnyLayout) {
  for_each_engine(device(), [](Random& random) {
    for (std::size_t i = 0; i < detail::kElementOps.size(); ++i) {
      const auto op = static_cast<ElementOp>(i);
      for (const DType dtype : dtypes_with(detail::info_of(op).kinds)) {
        for (int run = device().is_cpu() ? 1 : 4; run > 0; --run) {
          EXPECT_TRUE(random_case_is_right(op, dtype, device(), random));
        }
      }
    }
  });
}

TEST_P(ElementKernels, Float32FunctionsHoldOverTheWholeRange) {
  using enum ElementOp;
  Random random(3);
  const DenseTensor x = empty({6001});
  set_numbers(x, [&] {
    return random.one_in(2) ? random_operand(random, DType::float32)
                            : random_real(random, -110, 95);
  });
  const DenseTensor dout = number_input(x.shape(), x.dtype());
  for_each_simd_target([&] {
    for (const ElementOp op : {exp, log, tanh, sigmoid, gelu, silu}) {
      EXPECT_TRUE(computes_right(op, device(), {empty(x.shape()), x}));
    }
    for (const ElementOp op : {gelu_grad, silu_grad}) {
      EXPECT_TRUE(computes_right(op, device(), {empty(x.shape()), x, dout}, {-3.F}));
    }
  });
}

TEST_P(ElementKernels, CommonExponentsKeepTheSpecialCasesOfPow) {
  Random random(4);
  for_each_simd_target([&] {
    for (const DType dtype : dtypes_with(detail::kFloats)) {
      const DenseTensor x = empty({600}, dtype);
      set_numbers(x, [&] { return random_operand(random, dtype); });
      for (const double exponent : {-2., -1., -.5, 0., .5, 1., 2., 3., 2.5}) {
        EXPECT_TRUE(computes_right(ElementOp::pow, device(),
                                   {empty({600}, dtype), x, number_input({600}, dtype)},
                                   {Scalar(exponent).to(detail::accumulator_of(dtype))}));
      }
    }
  });
}

TEST_P(ElementKernels, ComplexFunctionsDoNotOverflowOnTheWay) {
  using enum ElementOp;
  const std::array<Number, 6> values{Number(1e308L, 1e308L),
                                     {-1e308L, 1e300L},
                                     {1e-300L, -1e-305L},
                                     {1000, 1},
                                     {-1000, 1},
                                     {-4, -0.L}};
  const DenseTensor z = empty({6}, DType::complex128);
  const DenseTensor out = empty({6}, DType::complex128);
  set_numbers(z, [&, i = 0]() mutable { return values[i++]; });
  for (const ElementOp op : {log, sqrt, rsqrt, tanh}) {
    EXPECT_TRUE(computes_right(op, device(), {out, z}));
  }
  EXPECT_TRUE(computes_right(div, device(), {out, z, number_input({6}, z.dtype())},
                             {std::complex(1e200, -3e200)}));
}

TEST(ElementKernelsOnCpu, ResultsDoNotDependOnThePlaceInARow) {
  const DenseTensor x = empty({19});
  set_numbers(x, [] { return -1.2345678L; });
  for_each_simd_target([&] {
    for (const char* op : {"exp", "tanh", "sigmoid", "gelu", "silu"}) {
      const std::vector<Number> got =
          numbers_of(run_kernel(op, Device::cpu(), {empty({19}), x})[0]);
      EXPECT_EQ(got, std::vector(19, got[0])) << op;
    }
  });
}

TEST(ElementKernelsOnCpu, AreInternal) {
  EXPECT_REFUSED(ValueError, "internal", call_kernel("exp", {empty({1 << 20}), empty({4})}));
}

}  // namespace
}  // namespace stridemesh::test
