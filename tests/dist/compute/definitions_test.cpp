// Every built-in op, on its own samples: each layout gives the dense result and gradients, and
// those are the gradients of finite differences. A new op needs no entry here.

#include <algorithm>

#include "operands.h"

namespace stridemesh::test {
namespace {

bool is_float(const AnyTensor& x) { return is_floating_point(x.dtype()); }

DenseTensor on_host(const AnyTensor& x) {
  const GradMode off(false);
  return to(x.is_distributed() ? gather(x.as<DistTensor>()) : x.as<DenseTensor>(), Device::cpu());
}

/// Runs the op on copies of what it writes, which may then be leaves, and of a tensor whose strides
/// decide the result. A complex result comes as pairs of real numbers.
OpResults results_of(const OpDef& op, std::vector<OpArg> values) {
  const bool reads_strides = op.name == "as_complex" || op.name == "as_strided";
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (op.params[place].access == Access::in && !reads_strides) continue;
    values[place].for_each_tensor([](AnyTensor& x) { x = clone(x); });
  }
  OpResults results = detail::dispatch_checked(op, values);
  for (AnyTensor& x : results) {
    if (is_complex(x.dtype())) x = as_real(x);
  }
  return results;
}

/// One number that depends on every element of the results, each with a weight of its own.
std::optional<AnyTensor> weighted_total(const OpResults& results) {
  std::optional<AnyTensor> total;
  std::uint64_t seed = 0;
  for (const AnyTensor& x : results) {
    if (!is_float(x)) continue;
    const AnyTensor own = sum(x * randn(x.shape(), ++seed, DType::float64));
    total = total ? *total + own : own;
  }
  return total;
}

DenseTensor finite_differences(const OpDef& op, const std::vector<OpArg>& values,
                               const DenseTensor& input) {
  constexpr double kStep = 1e-6;
  DenseTensor grad = zeros_like(input);
  const auto total_at = [&](std::int64_t i, double value) {
    const double before = std::exchange(input.data<double>()[i], value);
    const auto total = item(on_host(weighted_total(results_of(op, values)).value())).to<double>();
    input.data<double>()[i] = before;
    return total;
  };
  for (std::int64_t i = 0; i < input.numel(); ++i) {
    const double x = input.data<double>()[i];
    grad.data<double>()[i] = (total_at(i, x + kStep) - total_at(i, x - kStep)) / (2 * kStep);
  }
  return grad;
}

void expect_near(const DenseTensor& found, const DenseTensor& expected, double tolerance) {
  ASSERT_EQ(found.shape(), expected.shape());
  ASSERT_EQ(found.dtype(), expected.dtype());
  const std::vector<double> wanted = to_vector<double>(expected);
  const std::vector<double> got = to_vector<double>(found);
  for (std::size_t i = 0; i < got.size(); ++i) {
    ASSERT_NEAR(got[i], wanted[i], tolerance * (1 + std::abs(wanted[i]))) << "element " << i;
  }
}

/// The gradient of weighted_total() for each tensor of floats, or nothing if there is no total.
std::vector<DenseTensor> dense_gradients(const OpDef& op, std::vector<OpArg> values) {
  std::vector<DenseTensor> leaves;
  for (OpArg& arg : values) {
    arg.for_each_tensor([&](AnyTensor& x) {
      if (!is_float(x)) return;
      x = AnyTensor(leaves.emplace_back(clone(x.as<DenseTensor>()).requires_grad_()));
    });
  }
  const std::optional<AnyTensor> total = weighted_total(results_of(op, values));
  if (!total || leaves.empty()) return {};
  backward(*total);
  for (DenseTensor& x : leaves) x = x.has_grad() ? x.grad() : zeros_like(x);
  return leaves;
}

/// Any view of any layout, holding the values of x.
DistTensor spread(Sampler& sampler, const DenseTensor& x) {
  const DistTensor place = sampler.draw({x.shape().begin(), x.shape().end()}, DType::int32).tensor;
  const bool adds = place.dist_attr().pending().value_or(ReduceOp::sum) == ReduceOp::sum;
  const DistTensor typed = adds && x.dtype() == DType::float64
                               ? to(empty(place.dist_attr(), x.dtype()), place.device().type)
                               : to(place, x.dtype());
  return copy_(typed, x);
}

void check_sample(const Context& context, Random& random, const OpDef& op,
                  const std::vector<OpArg>& dense) {
  Sampler sampler(context, random);
  std::vector<OpArg> sharded = dense;
  std::vector<DistTensor> leaves;
  std::string trace = op.name;
  bool is_inside = true;
  for (OpArg& arg : sharded) {
    arg.for_each_tensor([&](AnyTensor& x) {
      DistTensor own = spread(sampler, x.as<DenseTensor>());
      trace += "\n  " + to_string(own);
      is_inside = own.mesh().position() >= 0;
      if (is_float(x)) leaves.push_back(own.requires_grad_());
      x = AnyTensor(own);
    });
  }
  SCOPED_TRACE(trace);
  const OpResults found = results_of(op, sharded);
  const OpResults expected = results_of(op, dense);
  ASSERT_EQ(found.size(), expected.size());
  for (std::size_t i = 0; i < found.size() && is_inside; ++i) {
    expect_near(on_host(found[i]), on_host(expected[i]), 1e-6);
  }

  const std::optional<AnyTensor> total = weighted_total(found);
  if (!total || leaves.empty()) return;
  backward(*total);
  const std::vector<DenseTensor> grads = dense_gradients(op, dense);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const DistTensor grad =
        leaves[i].has_grad() ? leaves[i].grad() : zeros_like(to(leaves[i], DType::float32));
    if (leaves[i].has_grad() && !leaves[i].dist_attr().pending()) {
      EXPECT_TRUE(grad.dist_attr() == leaves[i].dist_attr());
    }
    if (!is_inside) continue;
    expect_near(to(on_host(AnyTensor(grad)), DType::float64), grads.at(i), 1e-6);
  }
}

TEST(Definitions, HaveDocsAndSamples) {
  for (const OpDef* op : builtin_ops()) {
    SCOPED_TRACE(op->name);
    EXPECT_NO_THROW(detail::check_definition(*op));
    EXPECT_FALSE(op->doc.empty());
    EXPECT_TRUE(op->samples && !op->samples().empty());
  }
}

TEST(Definitions, HaveTheGradientsOfFiniteDifferences) {
  for (const OpDef* op : builtin_ops()) {
    SCOPED_TRACE(op->name);
    for (const std::vector<OpArg>& sample : op->samples()) {
      const std::vector<DenseTensor> grads = dense_gradients(*op, sample);
      auto grad = grads.begin();
      for (const OpArg& arg : sample) {
        arg.for_each_tensor([&](const AnyTensor& x) {
          if (!is_float(x) || grads.empty()) return;
          expect_near(*grad++, finite_differences(*op, sample, x.as<DenseTensor>()), 1e-6);
        });
      }
    }
  }
}

TEST(Definitions, GiveTheDenseResultAndGradientsInEveryLayout) {
  for_each_seed(4, [](const Context& context, Random& random) {
    for (const OpDef* op : builtin_ops()) {
      const auto serves = [&](const OpKernel& kernel) {
        return kernel.device.value_or(context.device().type) == context.device().type;
      };
      for (const std::vector<OpArg>& sample : op->samples()) {
        if (op->composite || std::ranges::any_of(op->kernels, serves)) {
          check_sample(context, random, *op, sample);
        } else {
          EXPECT_THROW(check_sample(context, random, *op, sample), TypeError) << op->name;
        }
      }
    }
  });
}

}  // namespace
}  // namespace stridemesh::test
