#pragma once

#include "kernels/strided.h"

namespace stridemesh::test {

/// Sets every element of a host tensor's storage to one of `values`.
DenseTensor filled_from(Random& random, DenseTensor x, const std::vector<Scalar>& values);

/// Host operands that the matmul kernel takes: transposed, padded and at odd offsets, with batches
/// that repeat or run backwards. Their values are small and whole, so any order of adding is exact.
struct MatmulCase {
  MatmulCase(Random& random, DType dtype, std::int64_t longest_side);

  /// Whether `result`, on a copy of out's storage, holds what plain loops give and nothing else.
  testing::AssertionResult is_right(const DenseTensor& result) const;

  DenseTensor out;
  DenseTensor a;
  DenseTensor b;
};

}  // namespace stridemesh::test
