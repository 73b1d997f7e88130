#pragma once

// The rule and the kernel of the elementwise ops that every device supplies. The rule reads only
// shapes, dtypes and numbers, so all ranks decide alike.

#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {

/// With `on_truth`, operands are first cast to bool. Arguments that are left out do not count.
OpRule element_rule(const OpArgs& args, ElementOp op, bool on_truth = false);

/// The dtype that PyTorch gives the tensors and operands of a call together.
DType common_dtype(const OpArgs& args);

bool element_commutes(ElementOp op, const OpArgs& args, const OpRule& rule, ReduceOp reduce);

/// The inputs are read before the output is written, and broadcast to it.
void run_element_kernel(ElementOp op, const KernelArgs& local);

}  // namespace stridemesh::detail
