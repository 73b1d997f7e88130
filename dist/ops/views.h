#pragma once

/// @file
/// Views of a DistTensor take the arguments of the dense ones, and throw the same errors. They work
/// on sharded dims, move no bytes and write through to `x`. Where the mesh cannot give a view, they
/// give a snapshot: a read-only copy, which throws OverwrittenError if it is read after `x` has
/// been written.

#include <optional>

#include <stridemesh/dense/views.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// The indices `range` of `dim`. Each stays on its rank, so the shards may be uneven.
/// @communicates Only for a snapshot, which a step other than 1 or -1 gives on a dim that is
///     block-cyclic, or was merged from a sharded inner dim.
///
/// @code
/// const sm::DistTensor tail = sm::slice(x, 0, sm::Slice(1, {}));
/// assert(tail.local().size(0) == (ctx.rank() == 0 ? 1 : 2));
/// @endcode
DistTensor slice(const DistTensor& x, std::int64_t dim, const Slice& range);

/// The elements at `index` of `dim`. On a sharded dim the result is on the ranks that own `index`,
/// and is absent elsewhere. It never communicates.
/// @code
/// assert(sm::select(x, 0, 3).has_local() == (ctx.rank() == 1));
/// @endcode
DistTensor select(const DistTensor& x, std::int64_t dim, std::int64_t index);

/// permute() reorders the dims, and unsqueeze() inserts one of size 1. They are always views.
DistTensor permute(const DistTensor& x, const Dims& dims);
DistTensor unsqueeze(const DistTensor& x, std::int64_t dim);
/// The diagonal of two dims, which may both be sharded. It gives a snapshot where a stepped slice()
/// of either would.
DistTensor diagonal(const DistTensor& x, std::int64_t offset = 0, std::int64_t dim1 = 0,
                    std::int64_t dim2 = 1);
/// Repeats dims of size 1. It is always a view.
DistTensor expand(const DistTensor& x, const Dims& shape);

/// Sliding windows along `dim`. It is a view if the dim lies on one rank, and otherwise a snapshot.
/// @communicates A window belongs to the owner of its first element, which fetches the rest.
DistTensor unfold(const DistTensor& x, std::int64_t dim, std::int64_t size, std::int64_t step);

/// The same elements under another shape. It gives a snapshot if a shard boundary falls inside a
/// row of the new shape, or if the strides of some shard might not allow a view.
/// @communicates Only such a row moves, to the rank that has most of it, unless that would more
///     than double the largest shard.
///
/// @code
/// const sm::DistTensor heads = sm::view(x, {2, 2, 6});
/// assert(!heads.is_read_only() && heads.local().size(0) == 1);
/// @endcode
DistTensor view(const DistTensor& x, const Dims& shape);

/// view(), but it copies where that would throw for the strides.
/// @aliases It is a view if there is one. A copy is read-only if a tensor on one rank would have
///     had a view.
/// @communicates As view(). Elements stay on their ranks as far as they can.
DistTensor reshape(const DistTensor& x, const Dims& shape);

/// view() as another dtype, as_real() and as_complex() give a snapshot if a new element would lie
/// on two ranks, if a shard's strides might not allow a view, or if `x` is Partial. The last two
/// keep a Partial sum as a view.
DistTensor view(const DistTensor& x, DType dtype);
DistTensor as_real(const DistTensor& x);
DistTensor as_complex(const DistTensor& x);

/// It is a view if every rank holds the whole storage. Of sharded storage it gives a snapshot, and
/// reads only the elements of `x` itself, which must fill one block.
/// @communicates A snapshot's elements move to default shards of its longest dim.
DistTensor as_strided(const DistTensor& x, const Dims& shape, const Dims& strides,
                      std::optional<std::int64_t> offset = std::nullopt);

namespace detail {
/// view(), or nothing where it would copy or throw.
std::optional<DistTensor> try_view(const DistTensor& x, const Dims& shape);
}  // namespace detail

}  // namespace stridemesh
