#pragma once

#include <stridemesh/transform/ops/attention_block.h>

namespace stridemesh::detail {

/// TensorType::attend() for DistTensor.
OpResults attend_on_shards(const AttentionCall& call);

}  // namespace stridemesh::detail
