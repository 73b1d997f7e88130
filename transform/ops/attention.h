#pragma once

// See docs/attention.md.

#include <cstdint>
#include <optional>

#include <stridemesh/transform/ops/layers.h>

namespace stridemesh {
namespace detail {
extern const OpDef& kAttentionOp;
}  // namespace detail

namespace nn {

struct AttentionOptions {
  /// Query i sees only the keys up to i + query_offset.
  bool is_causal = false;
  /// By default 1 / sqrt(width).
  std::optional<double> scale = std::nullopt;
  /// Lets each head of the keys and values serve several neighbouring heads of the queries.
  bool enable_gqa = false;
  /// For a KV cache: the position of the first query. Keys after the last query's are never read.
  std::int64_t query_offset = 0;
};

/// softmax(scale * query @ key.T + attn_mask) @ value, for tensors of shape (batch..., heads,
/// sequence, width), in memory that is linear in the sequence. A bool mask is true where a query
/// may attend. Sharded by batch or by head nothing moves; sharded by sequence, the keys pass round
/// a ring.
template <TensorLike T>
T scaled_dot_product_attention(const T& query, const T& key, const T& value,
                               const OptionalTensor<T>& attn_mask = std::nullopt,
                               const AttentionOptions& options = {}) {
  return detail::run_op(detail::kAttentionOp, query, key, value, attn_mask, 0.0, options.is_causal,
                        options.scale, options.enable_gqa, options.query_offset);
}

}  // namespace nn
}  // namespace stridemesh
