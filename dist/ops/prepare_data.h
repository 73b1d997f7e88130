#pragma once

/// @file
/// The same for sharded tensors. Each rank fits its own shard, and nothing here communicates.

#include <span>
#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {

/// A tensor with x's global dims and dist_attr whose shards meet `needs`. A shard that already
/// does is not copied, and an absent one stays absent. Where some ranks may have copied and others
/// not, an input comes back read-only.
DistTensor prepare_data(const DistTensor& x, const ArgNeeds& needs, TransformFlag flag = {});

/// All the arguments of one call, each with its own needs. A rank copies its shard of an input if
/// that shares memory with its shard of an output. So beside an output, every input is read-only.
std::vector<DistTensor> prepare_data(std::span<const DistTensor> args,
                                     std::span<const ArgNeeds> needs, TransformFlag flag = {});

/// Copies what a kernel wrote to the shards of `prepared` into those of `original`.
void write_back(const DistTensor& original, const DistTensor& prepared);

}  // namespace stridemesh
