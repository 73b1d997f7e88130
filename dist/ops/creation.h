#pragma once

// New sharded tensors. Each rank allocates only its own shard, on the context's device, and nothing
// here communicates.

#include <concepts>
#include <cstdint>
#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

DistTensor empty(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
/// In any layout, such as that of a view.
DistTensor empty(const DistAttr& dist_attr, DType dtype = DType::float32);

DistTensor zeros(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
DistTensor ones(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                DType dtype = DType::float32);
DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype = DType::float32);

// These have the values of their dense forms, in every layout.
DistTensor arange(std::int64_t count, const ProcessMesh& mesh, const Placements& placements,
                  DType dtype = DType::int64);
template <std::floating_point Count>
DistTensor arange(Count count, const ProcessMesh& mesh, const Placements& placements,
                  DType dtype = DType::int64) = delete;
DistTensor arange(const Scalar& start, const Scalar& end, const Scalar& step,
                  const ProcessMesh& mesh, const Placements& placements,
                  std::optional<DType> dtype = std::nullopt);
DistTensor rand(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                const Placements& placements, DType dtype = DType::float32);
DistTensor randn(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                 const Placements& placements, DType dtype = DType::float32);

/// With x's dist_attr, dtype, device and memory layout.
DistTensor empty_like(const DistTensor& x);
DistTensor zeros_like(const DistTensor& x);
DistTensor ones_like(const DistTensor& x);
DistTensor full_like(const DistTensor& x, const Scalar& value);

namespace detail {
/// The seed for the next tensor on `mesh` that has none. It does not communicate: each set of ranks
/// counts its own, since other ranks may skip them.
std::uint64_t next_seed(const ProcessMesh& mesh);
}  // namespace detail

}  // namespace stridemesh
