// The fused layers and attention on each instruction set, at widths on both sides of each vector
// size. The oracle is the composite form in float64, which shares no loop with them.

#include <cmath>
#include <functional>
#include <limits>

#include <stridemesh/dense/views.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/attention.h>
#include <stridemesh/transform/ops/nn.h>

#include "kernels/compute/numbers.h"

namespace stridemesh::test {
namespace {

using LayerInputs = std::vector<DenseTensor>;
using LayerFunction = std::function<DenseTensor(const LayerInputs&)>;

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();
constexpr std::array kLayerDTypes{DType::float32, DType::bfloat16, DType::float16};
constexpr std::array<std::int64_t, 10> kLayerWidths{3, 8, 15, 16, 32, 129, 143, 144, 145, 159};

/// Multiples of 1/16, which every dtype holds exactly.
DenseTensor layer_values(Random& random, const Dims& shape) {
  DenseTensor x = empty(shape, DType::float64);
  set_numbers(x, [&] { return random.between(-40, 40) / 16.L; });
  return x;
}

/// The output, and then the gradient of each input.
std::vector<std::vector<double>> layer_results(const LayerFunction& layer, LayerInputs inputs,
                                               DType dtype) {
  for (DenseTensor& x : inputs) {
    x = clone(to(x, dtype));
    x.requires_grad_();
  }
  const DenseTensor out = layer(inputs);
  Random random(2);
  std::vector<std::vector<double>> results{to_vector<double>(out)};
  for (const DenseTensor& x : grad({out}, inputs, {to(layer_values(random, out.shape()), dtype)})) {
    results.push_back(to_vector<double>(x));
  }
  return results;
}

/// The error is relative to a result's largest element, as the small ones come from cancellation.
void expect_like_float64(const LayerFunction& layer, const LayerInputs& inputs, DType dtype) {
  const auto wanted = layer_results(layer, inputs, DType::float64);
  const auto unit = static_cast<double>(4 * rounding_of(dtype) + 1e-5L);
  for_each_simd_target([&] {
    const auto got = layer_results(layer, inputs, dtype);
    for (std::size_t k = 0; k < got.size(); ++k) {
      double size = 0;
      for (const double x : wanted[k]) size = std::isfinite(x) ? std::max(size, std::abs(x)) : size;
      for (std::size_t i = 0; i < got[k].size(); ++i) {
        if (got[k][i] == wanted[k][i] || (std::isnan(got[k][i]) && std::isnan(wanted[k][i])))
          continue;
        ASSERT_NEAR(got[k][i], wanted[k][i], unit * size)
            << detail::concat("element ", i, " of result ", k, " in ", dtype, ", for ", inputs[0]);
      }
    }
  });
}

TEST(FusedKernels, LayersHoldAtEveryWidthAndKeepNanInItsRow) {
  Random random(1);
  for (const std::int64_t width : kLayerWidths) {
    const DenseTensor x = layer_values(random, {4, width});
    const DenseTensor other = layer_values(random, {4, width});
    const DenseTensor weight = layer_values(random, {width});
    const DenseTensor special = clone(x);
    special.data<double>()[2 * width - 1] = std::numeric_limits<double>::quiet_NaN();
    special.data<double>()[2 * width] = kHiddenScore;
    const DenseTensor targets = from_vector<std::int64_t>({width - 1, 0, width / 2, -100});
    using In = const LayerInputs&;
    const std::vector<std::pair<LayerFunction, LayerInputs>> cases{
        {[](In in) { return softmax(in[0], -1); }, {special}},
        {[](In in) { return log_softmax(in[0], -1); }, {special}},
        {[&](In in) { return layer_norm(in[0], {width}, in[1], in[2]); }, {x, weight, weight}},
        {[&](In in) { return nn::rms_norm(in[0], {width}, in[1], 1e-5); }, {x, weight}},
        {[&](In in) { return cross_entropy(in[0], targets, Reduction::none); }, {special}},
        {[](In in) { return nn::swiglu(in[0], in[1]); }, {special, other}},
        {[](In in) { return nn::dropout(in[0], 0.25, 7); }, {x}},
        {[](In in) { return nn::rope(in[0], 3); }, {layer_values(random, {3, 2 * width})}}};
    for (std::size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE(detail::concat("case ", i));
      for (const DType dtype : kLayerDTypes)
        expect_like_float64(cases[i].first, cases[i].second, dtype);
    }
  }
}

// Under a causal mask the rows have every length up to that of the keys.
TEST(FusedKernels, AttentionHoldsAtEveryLength) {
  Random random(1);
  for (const std::int64_t length : {5, 16, 40, 83}) {
    const Dims shape{1, 1, length, 8};
    for (const bool is_causal : {false, true}) {
      expect_like_float64(
          [&](const LayerInputs& in) {
            return nn::scaled_dot_product_attention(in[0], in[1], in[2], {},
                                                    {.is_causal = is_causal});
          },
          {layer_values(random, shape), layer_values(random, shape), layer_values(random, shape)},
          DType::float32);
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
