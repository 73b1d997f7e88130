#pragma once

// The layers of a transformer, and its optimizer; see docs/layers.md. They have a namespace of
// their own, where argument-dependent lookup cannot confuse them with a program's functions.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {
namespace nn {

/// The defaults are PyTorch's.
struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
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

/// Divides by the root mean square over the last dims, which have `normalized_shape`, and scales.
/// By default `eps` is the machine epsilon of float32, or of float64 for that dtype.
template <TensorLike T>
T rms_norm(const T& x, const Dims& normalized_shape, const OptionalTensor<T>& weight = std::nullopt,
           std::optional<double> eps = std::nullopt) {
  return detail::run_op(detail::kRmsNormOp, x, normalized_shape, weight, eps);
}

/// Rotary position embedding of x (..., sequence, head_dim), in Hugging Face's rotate-half form.
/// Elements i and i + head_dim / 2 turn by the angle (start + their index in the sequence) *
/// frequencies[i]. The default frequencies are theta^(-2 i / head_dim).
template <TensorLike T>
T rope(const T& x, std::int64_t start = 0, double theta = 10000,
       const OptionalTensor<T>& frequencies = std::nullopt) {
  return detail::run_op(detail::kRopeOp, x, start, theta, frequencies);
}

/// silu(gate) * up, for tensors of one shape.
template <TensorLike T>
T swiglu(const T& gate, const T& up) {
  return detail::run_op(detail::kSwigluOp, gate, up);
}

/// Zeroes the elements where the float32 rand(x.shape(), seed) is below p, and divides the rest by
/// 1 - p. So one seed gives one result in every layout. Give each call its own.
template <TensorLike T>
T dropout(const T& x, double p, std::uint64_t seed) {
  return detail::run_op(detail::kDropoutOp, x, p, seed);
}

/// One step of PyTorch's AdamW, in place. `step` counts from 1, and the two averages start as
/// zeros. Autograd does not record it. The four tensors of a parameter share a shape and a mesh.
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
