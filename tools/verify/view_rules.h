#pragma once

// What docs/layouts.md promises of a view, worked out before it is taken.

#include <cstdint>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/tools/command/view_chain.h>

namespace stridemesh::command::cases {

enum class Promise : std::uint8_t {
  alias,
  alias_or_snapshot,
  copy,     ///< One rank would copy too, so the result is independent.
  refusal,  ///< One rank has no such view either.
};

/// `shape` is that of the result.
Promise promise_for(const DistTensor& x, const ViewStep& step, const Dims& shape);

Promise promise_for_contiguous(const DistTensor& x, MemoryLayout order);

}  // namespace stridemesh::command::cases
