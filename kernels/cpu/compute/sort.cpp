#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/sort.h>

namespace stridemesh::detail {
namespace {

/// Integers that compare as the floats do. Both zeros are one, and so are all NaNs.
std::int64_t ordered_key(double value) {
  if (std::isnan(value)) return INT64_MAX;
  const auto size = std::bit_cast<std::int64_t>(std::fabs(value));
  return value < 0 ? -size : size;
}

using SortItem = std::pair<std::int64_t, std::int64_t>;

/// A long row is halved at its median first, so that an interrupt need not wait for all of it.
void sort_items(SortItem* items, std::int64_t count, Interruption& interruption) {
  constexpr std::int64_t kLongestAtOnce = 4 << 20;
  if (count <= kLongestAtOnce) return std::sort(items, items + count);
  std::nth_element(items, items + count / 2, items + count);
  if (!interruption.is_due()) sort_items(items, count / 2, interruption);
  if (!interruption.is_due()) sort_items(items + count / 2, count - count / 2, interruption);
}

}  // namespace

DenseTensor sorting_order_on_cpu(const DenseTensor& x, bool descending, std::int64_t count) {
  DenseTensor order = empty(x.shape(), DType::int64);
  if (x.numel() == 0) return order;
  const std::int64_t length = x.size(-1);
  const std::int64_t rows = x.numel() / length;
  // A sort takes as long as many passes over its memory.
  const auto threads =
      static_cast<int>(std::min<std::int64_t>(cpu::threads_for(16 * x.nbytes()), rows));
  std::vector<SortItem> room(threads * length);
  const std::byte* in = x.raw_data();
  auto* out = order.data<std::int64_t>();
  Interruption interruption;
  cpu::for_each_task(rows, threads, interruption, [&](std::int64_t row, int thread) {
    auto* items = room.data() + thread * length;
    for (std::int64_t i = 0; i < length; ++i) {
      auto key = cpu::load<std::int64_t>(in + (row * length + i) * sizeof(double));
      if (x.dtype() == DType::float64) key = ordered_key(std::bit_cast<double>(key));
      items[i] = {descending ? ~key : key, i};
    }
    if (count < length) std::nth_element(items, items + count, items + length);
    sort_items(items, std::min(count, length), interruption);
    for (std::int64_t i = 0; i < length; ++i) out[row * length + i] = items[i].second;
  });
  return order;
}

}  // namespace stridemesh::detail
