#pragma once

// Views of a DistTensor, with the meaning that they have in dense/views.h. They work on sharded
// dims, move no bytes and write through to the base. Where the mesh cannot give a view, they
// communicate and give a snapshot: a read-only copy. docs/layouts.md says when.

#include <optional>

#include <stridemesh/dense/views.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

DistTensor slice(const DistTensor& x, std::int64_t dim, const Slice& range);

/// On a sharded dim the result lives on the ranks that own `index`, and is absent elsewhere.
DistTensor select(const DistTensor& x, std::int64_t dim, std::int64_t index);

DistTensor permute(const DistTensor& x, const Dims& dims);
DistTensor unsqueeze(const DistTensor& x, std::int64_t dim);
DistTensor diagonal(const DistTensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0,
                    std::int64_t dim2 = 1);
DistTensor expand(const DistTensor& x, const Dims& shape);

/// Across shards, a window belongs to the owner of its first element, which fetches the rest. That
/// communicates, and the result is a read-only copy.
DistTensor unfold(const DistTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step);

DistTensor view(const DistTensor& x, const Dims& shape);

/// A view if there is one. Otherwise a copy that leaves elements on their ranks as far as it can;
/// if one rank alone would have had a view, the copy is read-only.
DistTensor reshape(const DistTensor& x, const Dims& shape);

DistTensor view(const DistTensor& x, DType dtype);
DistTensor as_real(const DistTensor& x);
DistTensor as_complex(const DistTensor& x);

/// Of sharded storage it gives a snapshot, and reads only x's own elements, which must fill one
/// block.
DistTensor as_strided(const DistTensor& x, const Dims& shape, const Dims& strides,
                      std::optional<std::int64_t> offset = std::nullopt);

namespace detail {
/// view(), or nothing where it would copy or throw.
std::optional<DistTensor> try_view(const DistTensor& x, const Dims& shape);
}  // namespace detail

}  // namespace stridemesh
