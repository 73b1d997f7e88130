#pragma once

/// @file
/// Kernels on sharded tensors.

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/call_kernel.h>

namespace stridemesh {

/// These forms of call_kernel() and call_op() let a list of DistTensors be written in braces.
inline void call_kernel(std::string_view op, const std::vector<DistTensor>& tensors,
                        const std::vector<Scalar>& attributes = {}, TransformFlag flag = {}) {
  call_kernel<DistTensor>(op, tensors, attributes, flag);
}

inline std::vector<DistTensor> call_op(std::string_view op, const std::vector<DistTensor>& inputs,
                                       const std::vector<Scalar>& attributes = {}) {
  return call_op<DistTensor>(op, inputs, attributes);
}

}  // namespace stridemesh
