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

}  // namespace

DenseTensor sorting_order_on_cpu(const DenseTensor& x, bool descending, std::int64_t count) {
  DenseTensor order = empty(x.shape(), DType::int64);
  if (x.numel() == 0) return order;
  const std::int64_t length = x.size(-1);
  const std::int64_t rows = x.numel() / length;
  // A sort takes as long as many passes over its memory.
  const auto threads =
      static_cast<int>(std::min<std::int64_t>(cpu::threads_for(16 * x.nbytes()), rows));
  std::vector<std::pair<std::int64_t, std::int64_t>> room(threads * length);
  const std::byte* in = x.raw_data();
  auto* out = order.data<std::int64_t>();
  cpu::for_each_task(rows, threads, [&](std::int64_t row, int thread) {
    auto* items = room.data() + thread * length;
    for (std::int64_t i = 0; i < length; ++i) {
      auto key = cpu::load<std::int64_t>(in + (row * length + i) * sizeof(double));
      if (x.dtype() == DType::float64) key = ordered_key(std::bit_cast<double>(key));
      items[i] = {descending ? ~key : key, i};
    }
    if (count < length) std::nth_element(items, items + count, items + length);
    std::sort(items, items + std::min(count, length));
    for (std::int64_t i = 0; i < length; ++i) out[row * length + i] = items[i].second;
  });
  return order;
}

}  // namespace stridemesh::detail
