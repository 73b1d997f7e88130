#pragma once

// These let a list of DistTensors be written in braces.

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/call_kernel.h>

namespace stridemesh {

inline void call_kernel(std::string_view op, const std::vector<DistTensor>& tensors,
                        const std::vector<Scalar>& attributes = {}, TransformFlag flag = {}) {
  call_kernel<DistTensor>(op, tensors, attributes, flag);
}

inline std::vector<DistTensor> call_op(std::string_view op, const std::vector<DistTensor>& inputs,
                                       const std::vector<Scalar>& attributes = {}) {
  return call_op<DistTensor>(op, inputs, attributes);
}

}  // namespace stridemesh
