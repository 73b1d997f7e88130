#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

/// Sums `dim` down to size 1 by halves: few kernels, and the accuracy of pairwise summation.
DenseTensor sum_by_halves(const DenseTensor& x, int dim) {
  std::int64_t count = x.shape()[dim];
  DenseTensor sums = clone(narrow(x, dim, 0, ceil_div(count, 2)));
  for (DenseTensor terms = x; count > 1; terms = sums) {
    const std::int64_t folded = count / 2;
    count -= folded;
    const DenseTensor front = narrow(sums, dim, 0, folded);
    combine_into(front, front, narrow(terms, dim, count, folded), ReduceOp::sum);
  }
  return narrow(sums, dim, 0, 1);
}

}  // namespace

void for_each_untangled(const DenseTensor& tangled, const DenseTensor& other,
                        const std::function<void(const DenseTensor&, const DenseTensor&)>& visit) {
  if (tangled.numel() == 0) return;
  std::int64_t span = 1;
  for (const std::int64_t d : dims_by_stride(DenseAccess::geometry(tangled))) {
    const std::int64_t size = tangled.shape()[d];
    const std::int64_t stride = std::abs(tangled.strides()[d]);
    if (stride < span) {
      // Indices this far apart clear all the smaller dims.
      const std::int64_t apart = stride == 0 ? size : std::min(size, ceil_div(span, stride));
      for (std::int64_t first = 0; first < apart; ++first) {
        const Slice some(first, {}, apart);
        for_each_untangled(slice(tangled, d, some), slice(other, d, some), visit);
      }
      return;
    }
    span += (size - 1) * stride;
  }
  visit(tangled, other);
}

void accumulate_(const DenseTensor& target, const DenseTensor& source) {
  if (target.numel() == 0) return;
  DenseTensor into = target;
  DenseTensor terms = source;
  for (int d = 0; d < into.ndim(); ++d) {
    if (into.strides()[d] != 0 || into.shape()[d] == 1) continue;
    into = narrow(into, d, 0, 1);
    terms = sum_by_halves(terms, d);
  }
  for_each_untangled(into, terms, [](const DenseTensor& sum, const DenseTensor& term) {
    combine_into(sum, sum, term, ReduceOp::sum);
  });
}

}  // namespace stridemesh::detail
