#pragma once

#include <boost/container/static_vector.hpp>

#include <stridemesh/dense/dims.h>

namespace stridemesh::detail {

/// Dims of two shapes that hold the same elements: a reshape mixes dims only within a group.
struct ReshapeGroup {
  InlineVector<std::uint8_t, kMaxDims> from;  ///< Outermost first. Dims of size 1 are in no group.
  InlineVector<std::uint8_t, kMaxDims> to;
  std::int64_t size = 1;
};

using ReshapeGroups = boost::container::static_vector<ReshapeGroup, kMaxDims>;

/// The smallest groups, outermost first, of two shapes with the same, non-zero product.
inline ReshapeGroups reshape_groups(const Dims& from, const Dims& to) {
  ReshapeGroups groups;
  std::int64_t to_size = 1;
  int next_to = 0;
  for (int d = 0; d < from.ndim(); ++d) {
    if (from[d] == 1) continue;
    if (groups.empty() || groups.back().size == to_size) {
      groups.push_back({});
      to_size = 1;
    }
    ReshapeGroup& group = groups.back();
    group.from.push_back(d);
    group.size *= from[d];
    for (; to_size < group.size; to_size *= to[next_to++]) {
      if (to[next_to] != 1) group.to.push_back(next_to);
    }
  }
  return groups;
}

}  // namespace stridemesh::detail
