#pragma once

// New sharded tensors. Each rank allocates only its own shard, on the context's device, and nothing
// here communicates.

#include <stridemesh/dist/dist_tensor.h>

namespace stridemesh {

DistTensor empty(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
DistTensor zeros(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype = DType::float32);

/// With x's dist_attr, dtype, device and memory layout.
DistTensor empty_like(const DistTensor& x);
DistTensor zeros_like(const DistTensor& x);

}  // namespace stridemesh
