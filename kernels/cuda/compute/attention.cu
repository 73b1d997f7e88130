// Runs the kernels of attention on the GPU.

#include <vector>

#include <stridemesh/kernels/cuda/compute/attention.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail::cuda {
namespace {

/// Calls `make(T())` for the kernel. `used` are its tensors, but for the block's own.
template <class Make>
void launch_on_scores(const AttentionBlock& block, std::vector<DenseTensor> used,
                      const Make& make) {
  for (const DenseTensor* x : {&block.mask, &block.largest, &block.total, &block.delta}) {
    if (x->has_storage()) used.push_back(*x);
  }
  const GpuLauncher launch("scaled_dot_product_attention", used);
  visit_kinds<kFloats>(block.query.dtype(), [&](auto tag) { launch(make(tag)); });
}

}  // namespace

void attention_weights(const AttentionBlock& block, const DenseTensor& products,
                       const DenseTensor& weights, const DenseTensor& factor) {
  launch_on_scores(block, {products, weights, factor}, [&]<class T>(T /*tag*/) {
    return AttentionWeightsKernel<T>{{block, products},
                                     block.largest.raw_data(),
                                     block.total.raw_data(),
                                     weights.raw_data(),
                                     factor.raw_data()};
  });
}

void attention_score_gradients(const AttentionBlock& block, const DenseTensor& products,
                               const DenseTensor& dweights, const DenseTensor& weights,
                               const DenseTensor& dscores) {
  launch_on_scores(block, {products, dweights, weights, dscores}, [&]<class T>(T /*tag*/) {
    return ScoreGradientsKernel<T>{{block, products},      block.largest.raw_data(),
                                   block.total.raw_data(), block.delta.raw_data(),
                                   dweights.raw_data(),    weights.raw_data(),
                                   dscores.raw_data()};
  });
}

}  // namespace stridemesh::detail::cuda
