#pragma once

// prepare_data for sharded tensors. Each rank fits its own shard; nothing here communicates.

#include <optional>
#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {

/// A tensor with x's global dims and dist_attr whose shards meet `needs`. A shard that already
/// does is not copied, and an absent one stays absent. Where some ranks may have copied and others
/// not, an input comes back read-only.
DistTensor prepare_data(const DistTensor& x, const ArgNeeds& needs, TransformFlag flag = {});
std::optional<DistTensor> prepare_data(const std::optional<DistTensor>& x, const ArgNeeds& needs,
                                       TransformFlag flag = {});
std::vector<DistTensor> prepare_data(const std::vector<DistTensor>& list, const ArgNeeds& needs,
                                     TransformFlag flag = {});

/// Copies what a kernel wrote to the shards of `prepared` into those of `original`.
void write_back(const DistTensor& original, const DistTensor& prepared);

}  // namespace stridemesh
