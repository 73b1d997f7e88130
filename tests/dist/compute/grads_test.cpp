// Each gradient, in random layouts, against central differences of its op on one rank.

#include <numeric>

#include <stridemesh/dist/tensor/dist_access.h>

#include "operands.h"

namespace stridemesh::test {
namespace {

using Denses = std::vector<DenseTensor>;
using Dists = std::vector<DistTensor>;

struct GradCase {
  std::string name;
  std::vector<Ints> shapes;
  std::function<DenseTensor(const Denses& x)> forward;
  std::function<Dists(const Dists& x, const DistTensor& dout)> backward;
  int low = -4;
};

Dists both(const std::pair<DistTensor, DistTensor>& grads) { return {grads.first, grads.second}; }

#define UNARY_GRAD(op, low, ...)                                                            \
  GradCase {                                                                                \
#op, {shape}, [=](const Denses& x) { return op(x[0] __VA_OPT__(, ) __VA_ARGS__); },       \
        [=](const Dists& x, const DistTensor& g) {                                            \
          return Dists{op##_grad(x[0], g __VA_OPT__(, ) __VA_ARGS__)};                        \
        },                                                                                    \
        low \
  }
#define BINARY_GRAD(op, low, a, b)                                                                 \
  GradCase {                                                                                       \
#op,                                                                                           \
        {a, b },                                                                                   \
         [](const Denses&                                                                          \
                x) { return op(x[0], x[1]); },                                                     \
                                            [](const Dists& x,                                     \
                                               const DistTensor&                                   \
                                                   g) { return both(op##_grad(x[0], g, x[1])); },  \
                                                                                               low \
  }

std::vector<GradCase> grad_cases(Random& random, Sampler& sampler) {
  const Ints shape = random.values(random.between(2, 3), 1, 4);
  const Ints left = sampler.narrower(shape);
  const Ints right = sampler.narrower(shape);
  const Ints row{shape.back()};
  const Ints matrix{shape.back(), 3};
  const Ints batch{2, 1, 3, shape.end()[-2]};
  const Dims dims(sampler.some_dims(shape));
  const bool keep = random.one_in(2);
  Ints rows = shape;
  rows.erase(rows.begin() + 1);
  Ints ids = random.values(product(rows), -1, static_cast<int>(shape[1]) - 1);
  ids[0] = 0;
  const DenseTensor classes = from_vector(ids, rows);
  const auto how = static_cast<Reduction>(random.between(0, 2));
  return {UNARY_GRAD(neg, -4),
          UNARY_GRAD(exp, -4),
          UNARY_GRAD(log, 1),
          UNARY_GRAD(sqrt, 1),
          UNARY_GRAD(tanh, -4),
          UNARY_GRAD(sigmoid, -4),
          UNARY_GRAD(gelu, -4),
          UNARY_GRAD(silu, -4),
          UNARY_GRAD(relu, 1),
          UNARY_GRAD(sum, -4, dims, keep),
          UNARY_GRAD(mean, -4, dims, keep),
          UNARY_GRAD(softmax, -4, dims[0]),
          UNARY_GRAD(log_softmax, -4, dims[0]),
          UNARY_GRAD(cross_entropy, -4, classes, how, -1),
          BINARY_GRAD(add, -4, left, right),
          BINARY_GRAD(sub, -4, left, right),
          BINARY_GRAD(mul, -4, left, right),
          BINARY_GRAD(div, 1, left, right),
          BINARY_GRAD(matmul, -4, shape, matrix),
          BINARY_GRAD(matmul, -4, shape, row),
          BINARY_GRAD(matmul, -4, row, matrix),
          BINARY_GRAD(matmul, -4, row, row),
          BINARY_GRAD(matmul, -4, batch, shape),
          {"layer_norm",
           {shape, row, row},
           [=](const Denses& x) { return layer_norm(x[0], row, x[1], x[2], 0.5); },
           [=](const Dists& x, const DistTensor& g) {
             const auto grads = layer_norm_grad(x[0], g, row, x[1], x[2], 0.5);
             return Dists{grads.x, grads.weight.value(), grads.bias.value()};
           }}};
}

TEST(ComputeProperty, GradientsMatchCentralDifferences) {
  for_each_seed(200, [](const Context& ctx, Random& random) {
    Sampler sampler(ctx, random);
    const std::vector<GradCase> cases = grad_cases(random, sampler);
    const GradCase& op = cases.at(random.between(0, std::ssize(cases) - 1));
    SCOPED_TRACE(op.name);
    Dists sharded;
    Denses unsharded;
    for (const Ints& shape : op.shapes) {
      const Sample x = sampler.draw(shape, DType::float64, op.low);
      sharded.push_back(x.tensor);
      unsharded.push_back(from_vector(x.array.values, shape));
    }
    const Dims shape = op.forward(unsharded).shape();
    const Sample dout = sampler.draw(Ints(shape.begin(), shape.end()), DType::float64);
    const auto objective = [&] {
      const std::vector<double> y = to_vector<double>(op.forward(unsharded));
      return std::inner_product(y.begin(), y.end(), dout.array.values.begin(), 0.0);
    };

    const Dists grads = op.backward(sharded, dout.tensor);
    for (std::size_t k = 0; k < unsharded.size(); ++k) {
      constexpr double kStep = 0x1p-17;
      auto* element = unsharded[k].data<double>();
      const Array slopes = Array::of(op.shapes[k], [&](const Ints& /*index*/) {
        *element += kStep;
        const double above = objective();
        *element -= 2 * kStep;
        const double below = objective();
        *element++ += kStep;
        return (above - below) / (2 * kStep);
      });
      expect_close(grads[k], slopes, DType::float64, 1e7);
      EXPECT_EQ(grads[k].dist_attr(), DistAttr(detail::DistAccess::layout(sharded[k]).reduced()));
    }
  });
}

}  // namespace
}  // namespace stridemesh::test
