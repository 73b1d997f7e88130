#pragma once

// Runs a registered kernel on sharded tensors, by its DimRule. docs/extending.md shows how.

#include <string_view>
#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/call_kernel.h>

namespace stridemesh {

/// `tensors` are all the kernel's arguments, in any layouts on one mesh. The outputs keep theirs,
/// and the inputs move to fit the first of them. The ranks of the mesh call it together.
void call_kernel(std::string_view op, const std::vector<DistTensor>& tensors,
                 const std::vector<Scalar>& attributes = {}, TransformFlag flag = {});

/// call_kernel() with new outputs, which lie where the inputs do.
std::vector<DistTensor> call_op(std::string_view op, const std::vector<DistTensor>& inputs,
                                const std::vector<Scalar>& attributes = {});

}  // namespace stridemesh
