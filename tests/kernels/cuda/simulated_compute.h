#pragma once

#include <string_view>

#include "emulator/simulator.h"

namespace stridemesh::test {

/// Runs the CUDA kernel that compute_ops.h calls `op`. matmul takes only integers here.
void simulate_compute(std::string_view op, std::span<const DenseTensor> tensors,
                      std::span<const Scalar> attributes, Simulator& simulator);

}  // namespace stridemesh::test
