#pragma once

// Boxes of global indices, and which of many meet one.

#include <cstddef>
#include <span>
#include <vector>

#include <boost/container/small_vector.hpp>

#include <stridemesh/dist/layout/index_set.h>

namespace stridemesh::detail {

/// A range for each dim.
using Bounds = boost::container::small_vector<Range, 3>;

Bounds bounds_of_shape(const Dims& shape);

/// Around the product of an IndexSet for each dim.
template <class IndexSets>
Bounds bounds_of(const IndexSets& sets) {
  Bounds bounds;
  for (const IndexSet& set : sets) bounds.push_back(set.bounds());
  return bounds;
}

bool is_empty(const Bounds& box);
Bounds intersection(const Bounds& a, const Bounds& b);

/// Disjoint boxes that cover `boxes` but not `hole`.
std::vector<Bounds> without(const std::vector<Bounds>& boxes, const Bounds& hole);

/// A bounding-volume hierarchy, so that a tensor may come in very many blocks.
class BoundsIndex {
 public:
  /// The boxes must outlive it.
  explicit BoundsIndex(std::vector<const Bounds*> boxes);

  /// The numbers of the boxes that meet `box`, in increasing order.
  std::vector<std::size_t> meeting(const Bounds& box) const;

 private:
  void build(std::size_t node, std::span<std::size_t> numbers);
  void find(std::size_t node, std::span<const std::size_t> numbers, const Bounds& box,
            std::vector<std::size_t>& found) const;

  std::vector<const Bounds*> boxes_;
  std::vector<std::size_t> order_;  // A node has a stretch of it, and its children the two halves.
  std::vector<Bounds> hulls_;       // By node. The children of node k are 2k + 1 and 2k + 2.
};

}  // namespace stridemesh::detail
