#pragma once

// Attention on one rank, for both tensor types. See Note [Attention in blocks].

#include <stridemesh/kernels/attention.h>
#include <stridemesh/transform/op_args.h>

namespace stridemesh::detail {

/// One call, whose tensors are as in an AttentionBlock. The forward pass gives `out`, `largest` and
/// `total`. The backward pass gives the gradients of the query, the key, the value and, if it is
/// wanted, the mask.
struct AttentionCall {
  std::string_view op;
  const AnyTensor& query;
  const AnyTensor& key;
  const AnyTensor& value;
  const AnyTensor* mask;
  double scale;
  std::int64_t diagonal;
  /// For the backward pass: `out`, `largest`, `total` and `dout`.
  std::span<const AnyTensor> saved{};
  bool wants_dmask = false;
};

/// Allocates `out`, `largest` and `total`, as they are before any key.
void start_forward(AttentionBlock& block);
/// Divides `out` by `total`. A query that has seen no key keeps zeros.
void finish_forward(const AttentionBlock& block);
/// Takes the tensors of AttentionCall::saved, and allocates `dquery`, and `dmask` if it is wanted.
void start_backward(AttentionBlock& block, std::span<const DenseTensor> saved, bool wants_dmask);
/// Allocates `dkey` and `dvalue`.
void start_key_gradients(AttentionBlock& block);

/// These keep an interval of `dim` in all the tensors that go with the queries, or with the keys.
void narrow_queries(AttentionBlock& block, int dim, std::int64_t start, std::int64_t length);
void narrow_keys(AttentionBlock& block, int dim, std::int64_t start, std::int64_t length);

/// Adds the block's keys to the results, or to the gradients.
void attend(AttentionBlock block);

/// TensorType::attend() for DenseTensor.
OpResults attend_dense(const AttentionCall& call);

}  // namespace stridemesh::detail
