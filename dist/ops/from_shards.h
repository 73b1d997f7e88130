#pragma once

#include <string_view>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

/// from_local() for a layout that is known. Only the ranks of its mesh call it.
DistTensor from_shards(std::string_view op, const DenseTensor& shard, const Distribution& layout);

/// The tensor whose shards were given as Partial("avg") over `count` ranks, and taken for `sum`: a
/// read-only copy with each shard divided by `count`. It does not communicate.
DistTensor averaged(std::string_view op, const DistTensor& sum, std::int64_t count);

}  // namespace stridemesh::detail
