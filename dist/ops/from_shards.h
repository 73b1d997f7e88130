#pragma once

#include <string_view>

#include <stridemesh/dist/dist_tensor.h>

namespace stridemesh::detail {

/// from_local() for a layout that is known, and has a shard on every rank of its mesh. Only those
/// ranks call it.
DistTensor from_shards(std::string_view op, const DenseTensor& shard, const Distribution& layout);

}  // namespace stridemesh::detail
