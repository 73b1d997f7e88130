#pragma once

#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/cat.h>

namespace stridemesh {

/// Joins tensors of one mesh along `dim`. The result is sharded like the largest of them, with
/// default shard boundaries if that is on `dim`. It communicates what each rank then lacks.
DistTensor cat(const std::vector<DistTensor>& tensors, std::int64_t dim = 0);

/// The same along a new `dim`. Tensors of one layout need no communication.
DistTensor stack(const std::vector<DistTensor>& tensors, std::int64_t dim = 0);

}  // namespace stridemesh
