#pragma once

// The fused kernels of the layers. Only the CPU and CUDA have them, and they are not in the set
// that a device supplies: elsewhere a layer runs as its composite form.
//
// A job is plain data, so it is also a CUDA kernel's argument. Its tensors hold float32, float16
// and bfloat16 in any mix. It computes in float32, and rounds once. It has at least one element,
// and its outputs share no memory with its inputs. The result never depends on the number of
// threads.

#include <cstdint>
#include <span>
#include <variant>

#include <stridemesh/dense/dense_tensor.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::layers {

/// Rows of contiguous floats. An optional operand that is left out has no data.
struct FloatRows {
  std::byte* data = nullptr;
  std::int64_t stride = 0;  ///< In bytes.
  DType dtype = DType::float32;
};

struct Extent {
  std::int64_t rows;
  std::int64_t width;
};

struct Softmax : Extent {
  bool takes_log;
  FloatRows out, x;
};

struct SoftmaxGrad : Extent {
  bool takes_log;
  FloatRows dx, y, dout;
};

/// layer_norm if it centres the rows, and else rms_norm. The weight and bias are one optional row.
struct Norm : Extent {
  bool centres;
  float eps;
  FloatRows out, x, weight, bias;
};

struct NormGrad : Extent {
  bool centres;
  float eps;
  FloatRows dx, x, dout, weight;
  /// Both are optional, and get a row of float32 sums for each `rows_per_sum` rows.
  FloatRows dweight, dbias;
  std::int64_t rows_per_sum;
};

struct Swiglu : Extent {
  FloatRows out, gate, up;
};

struct SwigluGrad : Extent {
  FloatRows dgate, dup, gate, up, dout;
};

/// Logits, with the smoothed target q[c] = weight[c] * (spread + (c is the target ? hit : 0)).
struct Classes : Extent {
  FloatRows logits, weight;
  const std::int64_t* targets;
  std::int64_t ignore_index;
  float hit, spread;
  /// If the columns are a shard of the classes: the class of each, in increasing order, and the
  /// largest logit of each unsharded row.
  const std::int64_t* classes;
  const float* tops;
};

/// For each row, the sums of exp(x - top) and of q * (x - top). An ignored row gives 1 and 0.
struct Loss : Classes {
  float* totals;
  float* picked;
};

/// dx = share * (mass * exp(x - top) / total - q), or 0 in an ignored row.
struct LossGrad : Classes {
  FloatRows dx;
  const float* shares;
  const float* masses;  ///< The sum of q over all classes. If null, it is 1.
  const float* totals;  ///< Given with `tops`.
};

/// The rows of each head of each batch. Strides are in bytes.
struct Heads {
  FloatRows rows;
  std::int64_t batch_stride, head_stride;

  STRIDEMESH_HOST_DEVICE FloatRows of(std::int64_t batch, std::int64_t head) const {
    return {rows.data + batch * batch_stride + head * head_stride, rows.stride, rows.dtype};
  }
};

/// Turns the pair of elements i and i + half by the angle position * frequencies[i], which is a
/// float32 product. x and out are (batches, heads, length, 2 * half).
struct Rope {
  static constexpr int kMaxHalf = 256;

  std::int64_t batches, heads, length, half;
  Heads out, x;
  std::int64_t start;
  bool turns_back;
  const float* given_frequencies;  ///< If null, they are in `frequencies`.
  float frequencies[kMaxHalf];
};

/// out = x * (rand >= p ? scale : 0). The elements of a row are consecutive in the random stream.
struct Dropout : Extent {
  FloatRows out, x;
  std::uint64_t seed;
  float p, scale;
  std::int64_t first_number;
  /// The rows run through these dims, of which the first is the quickest.
  int dims;
  std::int64_t sizes[kMaxDims], steps[kMaxDims];

  STRIDEMESH_HOST_DEVICE std::uint64_t number_of(std::int64_t row) const {
    std::int64_t number = first_number;
    for (int d = 0; d < dims; row /= sizes[d++]) number += row % sizes[d] * steps[d];
    return number;
  }
};

/// One parameter. Its tensors are contiguous, and all but the gradient are updated in place.
struct AdamWTensors {
  std::byte *parameter, *gradient, *exp_avg, *exp_avg_sq;
  std::int64_t count;
  DType parameter_dtype, gradient_dtype, exp_avg_dtype, exp_avg_sq_dtype;
};

/// The step's factors, with the bias corrections worked in.
template <class Real>
struct AdamWFactors {
  Real decay;         ///< 1 - lr * weight_decay
  Real rate1, rate2;  ///< 1 - beta1 and 1 - beta2
  Real beta2;
  Real step_size;   ///< lr / (1 - beta1^step)
  Real root_scale;  ///< 1 / sqrt(1 - beta2^step)
  Real eps;
};

struct AdamW {
  /// As many as the arguments of one launch hold.
  static constexpr int kMaxTensors = 72;

  AdamWFactors<float> factors;
  std::span<const AdamWTensors> tensors;
};

using Job = std::variant<Softmax, SoftmaxGrad, Norm, NormGrad, Swiglu, SwigluGrad, Loss, LossGrad,
                         Rope, Dropout, AdamW>;

/// False on a CPU that has no vectors with fused multiply-add.
bool runs_on_cpu();
void run_on_cpu(const Job& job);

/// Queues it on the current stream. `tensors` are those that it uses.
void run_on_gpu(std::string_view op, const Job& job, std::span<const DenseTensor> tensors);

}  // namespace stridemesh::detail::layers
// NOLINTEND(modernize-avoid-c-arrays)
