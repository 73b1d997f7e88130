#pragma once

// The kernels of attention. They are optional: transform/ops/attention_block.cpp does the same with
// the kernels that every device supplies.
//
// Note [Attention in blocks]
//
// The scores of all queries and keys never exist together. Each query keeps the `largest` score so
// far, the `total` of exp(score - largest), and in `out` the values summed with those weights. A
// further block of keys rescales these and adds to them, and after the last, `out` is divided by
// `total`. The backward pass works the weights out again from `largest` and `total`.

#include <cstdint>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// Some queries and some keys on one device. All tensors have the same number of dims, and one that
/// is left out has no storage. From `out` on, all but `dout` have the accumulator's dtype, and are
/// slices of contiguous tensors.
struct AttentionBlock {
  DenseTensor query;  ///< (batch..., heads, queries, width)
  DenseTensor key;  ///< (batch..., key heads, keys, width). Each head serves a run of query heads.
  DenseTensor value;
  DenseTensor mask;  ///< Bool or additive. It broadcasts to (batch..., heads, queries, keys).
  double scale = 1;
  std::int64_t diagonal = 0;  ///< Query i sees the keys up to i + diagonal.

  DenseTensor out{};
  DenseTensor largest{};  ///< (batch..., heads, queries, 1), as are `total` and `delta`.
  DenseTensor total{};

  // The backward pass adds to the last four.
  DenseTensor dout{};
  DenseTensor delta{};  ///< The sum of dout * out.
  DenseTensor dquery{};
  DenseTensor dkey{};
  DenseTensor dvalue{};
  DenseTensor dmask{};

  bool is_backward() const { return dout.has_storage(); }
};

namespace cpu {
/// For float32 matrices that are not empty and pass blas_form(). It leaves `dmask` alone.
void attend(const AttentionBlock& block);
}  // namespace cpu

namespace cuda {

// The steps between the products. `products` are those of the block's queries and keys. The further
// arguments are contiguous, and `weights` and `dscores` have the queries' dtype.

/// Updates `largest` and `total`. `factor` gets what `out` must be multiplied by.
void attention_weights(const AttentionBlock& block, const DenseTensor& products,
                       const DenseTensor& weights, const DenseTensor& factor);
/// `dweights` are the products of `dout` and the values.
void attention_score_gradients(const AttentionBlock& block, const DenseTensor& products,
                               const DenseTensor& dweights, const DenseTensor& weights,
                               const DenseTensor& dscores);

}  // namespace cuda
}  // namespace stridemesh::detail
