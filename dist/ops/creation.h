#pragma once

/// @file
/// New sharded tensors. Each takes the global shape, a mesh, and a placement for each mesh axis,
/// and throws ValueError if these do not fit together. A rank allocates only its own shard, on the
/// context's device, and nothing here communicates.

#include <concepts>
#include <cstdint>
#include <optional>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// A tensor whose elements are uninitialised.
DistTensor empty(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
/// The same in any layout, such as that of a view.
DistTensor empty(const DistAttr& dist_attr, DType dtype = DType::float32);

/// zeros(), ones() and full() set every element to 0, 1 or `value`.
/// @code
/// const sm::DistTensor y = sm::full({5, 2}, 0.5, mesh, {sm::Shard(0)}, sm::DType::bfloat16);
/// assert(y.local().size(0) == (ctx.rank() == 0 ? 3 : 2));
/// @endcode
DistTensor zeros(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                 DType dtype = DType::float32);
DistTensor ones(const Dims& shape, const ProcessMesh& mesh, const Placements& placements,
                DType dtype = DType::float32);
DistTensor full(const Dims& shape, const Scalar& value, const ProcessMesh& mesh,
                const Placements& placements, DType dtype = DType::float32);

/// Evenly spaced values, as for a DenseTensor.
DistTensor arange(std::int64_t count, const ProcessMesh& mesh, const Placements& placements,
                  DType dtype = DType::int64);
template <std::floating_point Count>
DistTensor arange(Count count, const ProcessMesh& mesh, const Placements& placements,
                  DType dtype = DType::int64) = delete;
DistTensor arange(const Scalar& start, const Scalar& end, const Scalar& step,
                  const ProcessMesh& mesh, const Placements& placements,
                  std::optional<DType> dtype = std::nullopt);

/// rand() and randn() have the values of their dense forms, so one seed gives one tensor in every
/// layout.
/// @code
/// const sm::DistTensor noise = sm::randn({4, 6}, /*seed=*/1, mesh, {sm::Shard(1)});
/// assert(sm::to_vector<float>(sm::gather(noise)) == sm::to_vector<float>(sm::randn({4, 6}, 1)));
/// @endcode
DistTensor rand(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                const Placements& placements, DType dtype = DType::float32);
DistTensor randn(const Dims& shape, std::uint64_t seed, const ProcessMesh& mesh,
                 const Placements& placements, DType dtype = DType::float32);

/// empty_like(), zeros_like(), ones_like() and full_like() take the shape, layout, dtype, device
/// and memory layout of `x`.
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
