#pragma once

// How ops run on DistTensor. The ranks of the operands' mesh call an op together.

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/transform/op_def.h>

namespace stridemesh {

namespace detail {

/// TensorType::run() for DistTensor.
OpResults run_on_shards(const OpArgs& args, const DistTensor& leader, const OpRule& rule,
                        const OpKernel& kernel);

void check_together(std::string_view op, const DistTensor& a, const DistTensor& b);

/// Whether some rank holds several intervals of a dim.
bool has_stripes(const DistTensor& x);

}  // namespace detail
}  // namespace stridemesh
