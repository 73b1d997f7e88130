#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>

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

/// Whether no stride falls within the span of the smaller ones, which rules out any overlap.
bool is_untangled(const Geometry& geometry) {
  std::int64_t span = 1;
  for (const std::int64_t d : dims_by_stride(geometry)) {
    if (std::abs(geometry.strides[d]) < span) return false;
    span += (geometry.shape[d] - 1) * std::abs(geometry.strides[d]);
  }
  return true;
}

void add_untangled(const DenseTensor& target, const DenseTensor& source) {
  for_each_untangled(target, source, [](const DenseTensor& sum, const DenseTensor& term) {
    combine_into(sum, sum, term, ReduceOp::sum);
  });
}

/// target += source, where the target's dim `outer` steps from window to window, and `inner` runs
/// through one.
void add_windows(const DenseTensor& target, const DenseTensor& source, int outer, int inner) {
  Dims order;
  for (int d = 0; d < target.ndim(); ++d) {
    if (d != inner) order.push_back(d);
  }
  Geometry covered;
  for (const std::int64_t d : order) {
    covered.shape.push_back(target.shape()[d]);
    covered.strides.push_back(target.strides()[d]);
  }
  order.push_back(inner);
  const int dim = outer - (outer > inner ? 1 : 0);
  const std::int64_t step = target.strides()[outer] / target.strides()[inner];
  covered.shape[dim] = (target.shape()[outer] - 1) * step + target.shape()[inner];
  covered.strides[dim] = target.strides()[inner];
  const DenseTensor under(target.storage(), target.dtype(), covered.shape, covered.strides,
                          target.offset());
  if (is_untangled(covered)) {
    return sum_windows_into(under, permute(source, order), {dim, step, 0, true});
  }
  // As after unfolding two dims, which are then summed one after the other.
  const DenseTensor sums = empty(covered.shape, target.dtype(), target.device());
  sum_windows_into(sums, permute(source, order), {dim, step});
  accumulate_(under, sums);
}

/// For a device that has only the documented kernels: a pass for each layer of overlap.
void sum_windows_in_passes(const DenseTensor& out, const DenseTensor& windows,
                           const WindowPlace& place) {
  const auto [dim, step, first, adds] = place;
  const std::int64_t size = windows.shape().back();
  const std::int64_t covered = (windows.shape()[dim] - 1) * step + size;
  const std::int64_t begin = std::min<std::int64_t>(first, 0);
  Dims shape = out.shape();
  shape[dim] = std::max(first + shape[dim], covered) - begin;
  const DenseTensor sums = zeros(shape, accumulator_of(out.dtype()), out.device());
  const DenseTensor wanted = narrow(sums, dim, first - begin, out.shape()[dim]);
  if (adds) copy_disjoint(wanted, out);
  add_untangled(unfold(narrow(sums, dim, -begin, covered), dim, size, step),
                to(windows, sums.dtype()));
  copy_disjoint(out, wanted);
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
  for (int inner = into.ndim() - 1; inner >= 0; --inner) {
    for (int outer = 0; outer < into.ndim() && into.shape()[inner] > 1; ++outer) {
      const auto [step, rest] = std::div(into.strides()[outer], into.strides()[inner]);
      const bool overlaps = rest == 0 && step > 0 && step < into.shape()[inner];
      if (outer != inner && into.shape()[outer] > 1 && overlaps) {
        return add_windows(into, terms, outer, inner);
      }
    }
  }
  add_untangled(into, terms);
}

void sum_windows_into(const DenseTensor& out, const DenseTensor& windows, WindowPlace place) {
  if (out.numel() == 0) return;
  const std::int64_t size = windows.shape().back();
  const std::int64_t count = windows.shape()[place.dim];
  // The step of a lone window means nothing, and may be large enough to overflow.
  if (count <= 1) place.step = std::max<std::int64_t>(size, 1);
  const auto starts_before = [&](std::int64_t position) {
    return std::clamp<std::int64_t>(ceil_div(position, place.step), 0, count);
  };
  const std::int64_t begin = starts_before(place.first - size + 1);
  const std::int64_t end = starts_before(place.first + out.shape()[place.dim]);
  if (size == 0 || begin >= end) {
    if (!place.adds) fill_(out, 0);
    return;
  }
  const DenseTensor terms = narrow(windows, place.dim, begin, end - begin);
  place.first -= begin * place.step;

  if (out.device().type == DeviceType::custom) return sum_windows_in_passes(out, terms, place);
  const auto kernel = out.device().is_cpu() ? sum_windows_on_cpu : sum_windows_on_gpu;
  const DType carried = accumulator_of(out.dtype());
  if (terms.dtype() == out.dtype() || carried == out.dtype()) {
    return kernel(out, to(terms, out.dtype()), place);
  }
  // Rounding the terms to the output's dtype first would lose their precision.
  const DenseTensor sums = empty(out.shape(), carried, out.device(), out.memory_layout());
  if (place.adds) copy_disjoint(sums, out);
  kernel(sums, to(terms, carried), place);
  copy_disjoint(out, sums);
}

}  // namespace stridemesh::detail
