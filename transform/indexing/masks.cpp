#include <algorithm>
#include <numeric>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/index_ops.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/indexing/masks.h>
#include <stridemesh/transform/indexing/rows.h>

namespace stridemesh {
namespace detail {

MaskKeys::MaskKeys(const DenseTensor& mask)
    : flat_(view(contiguous(mask), {mask.numel()})), ndim_(mask.ndim()), starts_{0} {
  const DenseTensor counts =
      empty({ceil_div(mask.numel(), kMaskTile)}, DType::int64, mask.device());
  run_key_kernel("mask_counts", {counts, flat_});
  const std::vector<std::int64_t> in_tiles = from_list(counts);
  std::partial_sum(in_tiles.begin(), in_tiles.end(), std::back_inserter(starts_));
}

DenseTensor MaskKeys::keys(std::int64_t first, std::int64_t size, std::int64_t offset) const {
  const Device device = flat_.device();
  if (size == 0) return empty({0}, DType::int64, device);
  const auto begin = std::upper_bound(starts_.begin(), starts_.end(), first) - 1;
  const auto end = std::lower_bound(begin, starts_.end(), first + size);
  std::vector<std::int64_t> starts(begin, end);
  for (std::int64_t& start : starts) start -= *begin;
  const std::int64_t skipped = (begin - starts_.begin()) * kMaskTile;
  const std::int64_t length = std::min((end - begin) * kMaskTile, flat_.numel() - skipped);

  const DenseTensor positions = empty({*end - *begin}, DType::int64, device);
  run_key_kernel("mask_positions",
                 {positions, narrow(flat_, 0, skipped, length), to_list(starts, device)});
  DenseTensor keys = narrow(positions, 0, first - *begin, size);
  if (offset + skipped != 0) {
    combine_into(keys, keys, expand(full({}, offset + skipped, DType::int64, device), {size}),
                 ReduceOp::sum);
  }
  return keys;
}

void MaskKeys::detach_from(const DenseTensor& target) {
  if (may_share_memory(flat_, target)) flat_ = clone(flat_);
}

std::int64_t mask_batch_size(Device device) { return device.is_cpu() ? 1 << 15 : 1 << 21; }

void get_masked(const DenseTensor& rows, const DenseTensor& table, const MaskKeys& mask) {
  const std::int64_t batch = mask_batch_size(table.device());
  for (std::int64_t first = 0; first < mask.count(); first += batch) {
    const std::int64_t size = std::min(batch, mask.count() - first);
    get_rows(narrow(rows, 0, first, size), table, mask.ndim(), mask.keys(first, size));
  }
}

void put_masked(const DenseTensor& table, MaskKeys mask, DenseTensor rows, bool accumulate) {
  if (mask.count() == 0 || table.numel() == 0) return;
  mask.detach_from(table);
  if (may_share_memory(rows, table)) rows = snapshot(rows);
  rows = expand(rows, joined_dims("index_put_", {mask.count()}, table.shape(), mask.ndim()));
  std::int64_t batch = mask_batch_size(table.device());
  // Then add_rows() copies the rows, so a batch counts their elements.
  if (rows.dtype() != table.dtype()) batch = ceil_div(batch, rows.numel() / mask.count());
  for (std::int64_t first = 0; first < mask.count(); first += batch) {
    const std::int64_t size = std::min(batch, mask.count() - first);
    (accumulate ? add_rows : put_rows)(table, mask.ndim(), mask.keys(first, size),
                                       narrow(rows, 0, first, size));
  }
}

}  // namespace detail

DenseTensor nonzero(const DenseTensor& x) {
  detail::check_has_storage("nonzero", x);
  const detail::MaskKeys mask(to(x, DType::bool_));
  if (x.ndim() == 1) return view(mask.keys(0, mask.count()), {mask.count(), 1});
  DenseTensor result = empty({mask.count(), x.ndim()}, DType::int64, x.device());
  const Dims units = detail::Geometry::dense(x.shape()).strides;
  const std::int64_t batch = detail::mask_batch_size(x.device());
  for (std::int64_t first = 0; first < mask.count(); first += batch) {
    const DenseTensor keys = mask.keys(first, std::min(batch, mask.count() - first));
    const DenseTensor digits = empty({x.ndim(), keys.numel()}, DType::int64, x.device());
    for (int d = 0; d < x.ndim(); ++d) {
      detail::run_key_kernel("index_digits", {digits[d], keys}, {units[d], x.shape()[d]});
    }
    detail::copy_disjoint(narrow(result, 0, first, keys.numel()), transpose(digits));
  }
  return result;
}

}  // namespace stridemesh
