#pragma once

#include <algorithm>
#include <cstdint>

#include <stridemesh/dense/views.h>

namespace stridemesh::detail {

/// Visits views of `x` that follow each other in row-major order. Split into `parts` along its
/// first dim, each gives pieces of at most `elements`.
template <class Tensor, class Visit>
void for_each_block(const Tensor& x, std::int64_t elements, std::int64_t parts, Visit&& visit) {
  if (x.numel() <= elements) return visit(x);
  const std::int64_t rows = x.shape()[0];
  const std::int64_t step = elements / (x.numel() / rows) * parts;
  if (step == 0) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for_each_block(select(x, 0, row), elements, parts, visit);
    }
    return;
  }
  for (std::int64_t row = 0; row < rows; row += step) {
    visit(narrow(x, 0, row, std::min(step, rows - row)));
  }
}

}  // namespace stridemesh::detail
