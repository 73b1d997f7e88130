#pragma once

/// @file
/// The layers of a transformer, and its optimizer. They have a namespace of their own, where
/// argument-dependent lookup cannot confuse them with a program's functions. `nn` also has
/// softmax(), log_softmax(), layer_norm() and cross_entropy(). Each layer returns a new tensor.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {
namespace nn {

/// The options of adamw_(). The defaults are PyTorch's.
struct AdamWOptions {
  /// The learning rate.
  double lr = 1e-3;
  /// `beta1` is the decay of the average gradient, and `beta2` that of its square.
  double beta1 = 0.9;
  double beta2 = 0.999;
  /// It is added to the denominator.
  double eps = 1e-8;
  /// Each step first shrinks a parameter by `lr` times this.
  double weight_decay = 1e-2;
};

}  // namespace nn

namespace detail {
extern const OpDef &kRmsNormOp, &kRopeOp, &kSwigluOp, &kDropoutOp;

void run_adamw(std::span<const AnyTensor> parameters, std::span<const AnyTensor> gradients,
               std::span<const AnyTensor> exp_avgs, std::span<const AnyTensor> exp_avg_sqs,
               std::int64_t step, const nn::AdamWOptions& options);
}  // namespace detail

namespace nn {

using stridemesh::cross_entropy;
using stridemesh::layer_norm;
using stridemesh::log_softmax;
using stridemesh::softmax;

/// Divides by the root mean square over the last dims, and multiplies by `weight`.
/// @param normalized_shape The sizes of those dims.
/// @param eps It is added to the mean square. By default it is the machine epsilon of float32, or
///     of float64 for that dtype.
/// @communicates One number for each row, if the rows are sharded.
/// @throws ValueError if the shape of `x` does not end in `normalized_shape`.
///
/// @code
/// const sm::DistTensor gain = sm::ones({6}, mesh, {sm::Replicate()});
/// assert(sm::nn::rms_norm(x, {6}, gain).dist_attr() == x.dist_attr());
/// @endcode
template <TensorLike T>
T rms_norm(const T& x, const Dims& normalized_shape, const OptionalTensor<T>& weight = std::nullopt,
           std::optional<double> eps = std::nullopt) {
  return detail::run_op(detail::kRmsNormOp, x, normalized_shape, weight, eps);
}

/// Rotary position embedding, in Hugging Face's rotate-half form. Elements `i` and
/// `i + head_dim / 2` turn by the angle `position * frequencies[i]`.
/// @param x It has the shape (..., sequence, head_dim).
/// @param start The position of the first index of the sequence.
/// @param frequencies By default they are `theta ** (-2 * i / head_dim)`.
/// @communicates Only if the last dim is sharded, or the sequence is block-cyclic.
/// @throws ValueError if `head_dim` is odd, or `frequencies` has not half as many elements.
template <TensorLike T>
T rope(const T& x, std::int64_t start = 0, double theta = 10000,
       const OptionalTensor<T>& frequencies = std::nullopt) {
  return detail::run_op(detail::kRopeOp, x, start, theta, frequencies);
}

/// `silu(gate) * up` in one pass. It communicates as an elementwise op does.
/// @throws ValueError if the shapes differ.
template <TensorLike T>
T swiglu(const T& gate, const T& up) {
  return detail::run_op(detail::kSwigluOp, gate, up);
}

/// Zeroes the elements where the float32 `rand(x.shape(), seed)` is below `p`, and divides the rest
/// by `1 - p`.
/// @param seed One seed gives one result in every layout. Give each call its own.
/// @communicates Nothing moves if the shards are intervals and `x` is not Partial.
/// @throws ValueError unless `p` is from 0 to 1.
template <TensorLike T>
T dropout(const T& x, double p, std::uint64_t seed) {
  return detail::run_op(detail::kDropoutOp, x, p, seed);
}

/// One step of PyTorch's AdamW, in place. Autograd does not record it.
/// @param exp_avgs,exp_avg_sqs The running averages, which start as zeros.
/// @param step It counts from 1.
/// @communicates Nothing moves if the four tensors of a parameter have one layout. Otherwise the
///     step runs in that of `exp_avgs`.
/// @throws ValueError before anything is written, if the lists differ in length or the four tensors
///     of a parameter differ in shape or mesh.
///
/// @code
/// sm::nn::adamw_<sm::DistTensor>({x}, {sm::ones_like(x)}, {sm::zeros_like(x)},
///                                {sm::zeros_like(x)}, /*step=*/1, {.lr = 0.1});
/// assert(sm::item(x[{0, 0}])->to<float>() < 0);
/// @endcode
template <TensorLike T>
void adamw_(const std::vector<T>& parameters, const std::vector<T>& gradients,
            const std::vector<T>& exp_avgs, const std::vector<T>& exp_avg_sqs, std::int64_t step,
            const AdamWOptions& options = {}) {
  const auto borrowed = [](const std::vector<T>& list) {
    std::vector<AnyTensor> tensors;
    tensors.reserve(list.size());
    for (const T& x : list) tensors.push_back(AnyTensor::borrow(x));
    return tensors;
  };
  detail::run_adamw(borrowed(parameters), borrowed(gradients), borrowed(exp_avgs),
                    borrowed(exp_avg_sqs), step, options);
}

}  // namespace nn
}  // namespace stridemesh
