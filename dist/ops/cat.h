#pragma once

#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/cat.h>

namespace stridemesh {

/// Joins tensors of one mesh along `dim`.
/// @return A new tensor that is sharded like the largest input, with default shard boundaries if
///     that is along `dim`.
/// @communicates Each rank receives the elements that it then lacks.
/// @throws ValueError if the list is empty, or the meshes or the other dims differ.
///
/// @code
/// assert(sm::cat({x, x}, 1).shape() == sm::Dims({4, 12}));
/// @endcode
DistTensor cat(const std::vector<DistTensor>& tensors, std::int64_t dim = 0);

/// The same along a new `dim`, for tensors of one shape. Tensors of one layout need no
/// communication.
DistTensor stack(const std::vector<DistTensor>& tensors, std::int64_t dim = 0);

}  // namespace stridemesh
