#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// The address ranges of many tensors, such as all the targets of one call.
class Footprint {
 public:
  explicit Footprint(std::span<const DenseTensor> tensors);

  /// Whether x may share memory with one of them, in O(log n).
  bool meets(const DenseTensor& x) const;

 private:
  std::vector<Geometry::Reach> ranges_;  // By begin. Each end is the largest so far.
};

}  // namespace stridemesh::detail
