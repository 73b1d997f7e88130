#pragma once

// Random advanced indices, and plain loops that say what NumPy makes of them.

#include <string>
#include <vector>

#include "dist/oracle.h"

namespace stridemesh::test {

struct Entry {
  enum Kind : std::uint8_t { kInteger, kSlice, kNewAxis, kEllipsis, kIds, kMask };

  Kind kind;
  Ints shape{};   ///< Of ids or a mask.
  Ints values{};  ///< Their elements; an integer; a slice's start, length and step; skipped dims.
};

/// Valid entries for a tensor of `shape`, with an explicit or implied Ellipsis.
std::vector<Entry> random_index(Random& random, const Ints& shape);

Picked picked_by(const Picked& x, const std::vector<Entry>& entries);

std::string to_string(const Entry& entry);

/// `shape` with some leading dims dropped and some others set to 1.
Ints broadcastable_to(Random& random, Ints shape);

/// A tensor of shape `from`, broadcast to `to`.
Picked broadcast(const Ints& from, const Ints& to);

}  // namespace stridemesh::test
