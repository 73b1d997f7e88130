#pragma once

/// @file
/// Attention on dense and sharded tensors.

#include <cstdint>
#include <optional>

#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {
namespace detail {
extern const OpDef& kAttentionOp;
}  // namespace detail

namespace nn {

/// The options of scaled_dot_product_attention().
struct AttentionOptions {
  /// Query i sees only the keys up to i + query_offset.
  bool is_causal = false;
  /// The factor of the scores. By default it is 1 / sqrt(width).
  std::optional<double> scale = std::nullopt;
  /// Lets each head of the keys and values serve several neighbouring heads of the queries.
  bool enable_gqa = false;
  /// For a KV cache: the position of the first query. Keys after the last query's are never read.
  std::int64_t query_offset = 0;
};

/// `softmax(scale * query @ key.T + attn_mask) @ value`, in memory that is linear in the sequence.
/// A query that sees no key gives zeros.
/// @param query,key,value Each has the shape (batch..., heads, sequence, width), and all have one
///     float dtype.
/// @param attn_mask It broadcasts to (batch..., heads, queries, keys). A bool mask is true where a
///     query may attend, and a float mask is added to the scores.
/// @return A new tensor with a row for each query, as wide as the values.
/// @communicates Nothing moves if all three are sharded alike by batch or by head. If they are
///     sharded by sequence, the keys and values pass round a ring.
/// @throws ValueError if the shapes do not fit together.
/// @throws TypeError if the dtypes differ.
///
/// @code
/// const sm::DistTensor q = sm::randn({1, 2, 5, 8}, 1, mesh, {sm::Shard(1)});
/// const auto y = sm::nn::scaled_dot_product_attention(q, q, q, {}, {.is_causal = true});
/// assert(y.dist_attr() == q.dist_attr());
/// @endcode
template <TensorLike T>
T scaled_dot_product_attention(const T& query, const T& key, const T& value,
                               const OptionalTensor<T>& attn_mask = std::nullopt,
                               const AttentionOptions& options = {}) {
  return detail::run_op(detail::kAttentionOp, query, key, value, attn_mask, 0.0, options.is_causal,
                        options.scale, options.enable_gqa, options.query_offset);
}

}  // namespace nn
}  // namespace stridemesh
