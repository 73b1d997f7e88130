#pragma once

// The loops of a get, put or add of rows, for CPU and GPU alike. index_ops.h has the terms.

#include <cstddef>
#include <cstdint>
#include <span>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// In bytes, into the table and into the rows.
struct IndexOffsets {
  std::int64_t table = 0;
  std::int64_t rows = 0;
};

struct IndexLoop {
  std::int64_t size = 1;
  IndexOffsets stride;
};

/// Innermost first. None has size 1, and none continues the one before.
class IndexLoops : public boost::container::static_vector<IndexLoop, kMaxDims> {
 public:
  /// Adds an outer loop, or merges it into the last.
  void nest_in(const IndexLoop& loop);

  std::int64_t count() const;

  IndexOffsets at(std::int64_t index) const {
    IndexOffsets offsets;
    for (const IndexLoop& loop : *this) {
      const std::int64_t steps = &loop == &back() ? index : index % loop.size;
      if (&loop != &back()) index /= loop.size;
      offsets.table += steps * loop.stride.table;
      offsets.rows += steps * loop.stride.rows;
    }
    return offsets;
  }
};

/// From the outside in, the work is: `outer`, the keys, `inner`, and a run of bytes. The dims of a
/// row go to `outer` or `inner` so that the side that is written is walked in memory order.
struct IndexPlan {
  std::byte* table = nullptr;
  std::byte* rows = nullptr;
  const std::int64_t* keys = nullptr;
  std::int64_t count = 0;  ///< Of keys.

  std::int64_t run_bytes = 0;  ///< Contiguous on both sides; one element at least.
  IndexLoops inner;
  IndexLoops by_key;   ///< From a key to its place in the table.
  IndexLoops by_item;  ///< From the position of a key to its place in the rows.
  IndexLoops outer;

  std::int64_t bytes() const { return outer.count() * count * inner.count() * run_bytes; }
};

enum class Written : std::uint8_t { rows, table };

/// For the arguments of index_get, or of index_put and index_add.
IndexPlan plan_index(Written written, std::span<const DenseTensor> tensors,
                     std::span<const Scalar> attributes);

}  // namespace stridemesh::detail
