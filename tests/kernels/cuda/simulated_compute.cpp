#include "kernels/cuda/simulated_compute.h"

#include <algorithm>

#include <stridemesh/kernels/cuda/compute/creation.h>
#include <stridemesh/kernels/cuda/compute/elementwise.h>
#include <stridemesh/kernels/cuda/compute/integer_matmul.h>
#include <stridemesh/kernels/cuda/compute/reduce.h>

namespace stridemesh::test {

void simulate_compute(std::string_view op, std::span<const DenseTensor> tensors,
                      std::span<const Scalar> attributes, Simulator& simulator) {
  using namespace detail;
  const auto* const element_op = std::find_if(kElementOps.begin(), kElementOps.end(),
                                              [&](const auto& info) { return info.name == op; });
  if (element_op != kElementOps.end()) {
    const auto index = static_cast<ElementOp>(element_op - kElementOps.begin());
    detail::cuda::launch_elementwise(index, tensors, attributes, simulator);
  } else if (op == "rand") {
    detail::cuda::launch_random<RandomLaw::uniform>(tensors[0], attributes, simulator);
  } else if (op == "randn") {
    detail::cuda::launch_random<RandomLaw::normal>(tensors[0], attributes, simulator);
  } else if (op == "arange") {
    detail::cuda::launch_arange(tensors[0], attributes, simulator);
  } else if (op == "matmul") {
    detail::cuda::launch_integer_matmul(tensors, simulator);
  } else if (op.starts_with("arg")) {
    detail::cuda::launch_arg_reduce(parse_reduce_op(op.substr(3)), tensors, simulator);
  } else {
    const ReduceOp reduce = parse_reduce_op(op.substr(op.starts_with('a') ? 1 : 0));
    detail::cuda::launch_reduce(reduce, tensors, simulator);
  }
}

}  // namespace stridemesh::test
