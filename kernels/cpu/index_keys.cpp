#include <algorithm>

#include <stridemesh/kernels/cpu/index_rows.h>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

std::span<std::int64_t> list_of(const DenseTensor& x) {
  return {x.data<std::int64_t>(), static_cast<std::size_t>(x.numel())};
}

void get_kernel(Tensors tensors, Attributes attributes) {
  cpu::get_rows(plan_index(Written::rows, tensors, attributes));
}

void put_kernel(Tensors tensors, Attributes attributes) {
  cpu::put_rows(plan_index(Written::table, tensors, attributes));
}

void add_kernel(Tensors tensors, Attributes attributes) {
  cpu::add_rows(plan_index(Written::table, tensors, attributes), tensors[0].dtype());
}

void keys_kernel(Tensors tensors, Attributes attributes) {
  const std::span<std::int64_t> keys = list_of(tensors[0]);
  const std::span<const std::int64_t> ids = list_of(tensors[1]);
  const auto size = attributes[0].to<std::int64_t>();
  const auto lowest = attributes[1].to<std::int64_t>();
  std::int64_t signs = 0;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    keys[i] = extend_key(keys[i], ids[i], size, lowest);
    signs |= keys[i];
  }
  if (signs < 0) keys.back() = 1;
}

void digits_kernel(Tensors tensors, Attributes attributes) {
  const std::span<const std::int64_t> keys = list_of(tensors[1]);
  const auto unit = attributes[0].to<std::int64_t>();
  const auto size = attributes[1].to<std::int64_t>();
  std::transform(keys.begin(), keys.end(), list_of(tensors[0]).begin(),
                 [&](std::int64_t key) { return key / unit % size; });
}

void mask_counts_kernel(Tensors tensors, Attributes /*attributes*/) {
  const std::byte* mask = tensors[1].raw_data();
  std::int64_t left = tensors[1].numel();
  for (std::int64_t& count : list_of(tensors[0])) {
    const std::int64_t size = std::min(left, kMaskTile);
    count = size - std::count(mask, mask + size, std::byte{0});
    mask += size;
    left -= size;
  }
}

void mask_positions_kernel(Tensors tensors, Attributes /*attributes*/) {
  const std::span<std::int64_t> positions = list_of(tensors[0]);
  const std::byte* mask = tensors[1].raw_data();
  // Stores always and advances if true, since a branch on a random mask is often mispredicted.
  std::size_t found = 0;
  for (std::int64_t i = 0, size = tensors[1].numel(); i < size && found < positions.size(); ++i) {
    positions[found] = i;
    found += mask[i] != std::byte{0} ? 1 : 0;
  }
}

}  // namespace

IndexFunctions cpu_index_functions() {
  return {get_kernel,    put_kernel,         add_kernel,           keys_kernel,
          digits_kernel, mask_counts_kernel, mask_positions_kernel};
}

}  // namespace stridemesh::detail
