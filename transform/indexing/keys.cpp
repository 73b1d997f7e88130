#include <utility>

#include <stridemesh/kernels/index_ops.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/keys.h>

namespace stridemesh {
namespace {

using detail::fail;
using detail::Ids;

thread_local bool checking = true;

/// A uint64 beyond int64 turns negative in the cast, and must not then wrap.
std::int64_t lowest_of(const Ids<DenseTensor>& ids, std::int64_t size) {
  return ids.wraps && ids.values.dtype() != DType::uint64 ? -size : 0;
}

void throw_first_fault(std::string_view op, std::span<const Ids<DenseTensor>> ids,
                       const Dims& shape) {
  for (std::size_t k = 0; k < ids.size(); ++k) {
    for (const std::int64_t id : to_vector<std::int64_t>(ids[k].values)) {
      if (id >= lowest_of(ids[k], shape[k]) && id < shape[k]) continue;
      const bool is_unsigned = ids[k].values.dtype() == DType::uint64;
      fail<IndexError>(
          op, "index ",
          is_unsigned ? std::to_string(static_cast<std::uint64_t>(id)) : std::to_string(id),
          " is out of range for axis ", ids[k].axis, " of size ", shape[k]);
    }
  }
}

}  // namespace

UncheckedIndices::UncheckedIndices() : was_checking_(std::exchange(checking, false)) {}
UncheckedIndices::~UncheckedIndices() { checking = was_checking_; }

namespace detail {

bool checks_indices() { return checking; }

void run_key_kernel(std::string_view op, std::initializer_list<DenseTensor> tensors,
                    std::initializer_list<Scalar> attributes) {
  const DenseTensor& out = *tensors.begin();
  if (out.numel() > 0) {
    device_kernel(op, out.device().type, out.dtype()).function(tensors, attributes);
  }
}

bool is_assignable(const Dims& target, const Dims& source) {
  for (int d = 0; d < source.ndim(); ++d) {
    const int at = d + target.ndim() - source.ndim();
    if (source[d] != 1 && (at < 0 || source[d] != target[at])) return false;
  }
  return true;
}

Dims joined_dims(std::string_view op, Dims first, const Dims& rest, int from) {
  check_ndim(op, first.size() + rest.size() - from);
  for (int d = from; d < rest.ndim(); ++d) first.push_back(rest[d]);
  return first;
}

Dims broadcast_items(std::string_view op, const Dims& a, const Dims& b) {
  const Dims& shorter = a.ndim() < b.ndim() ? a : b;
  Dims result = a.ndim() < b.ndim() ? b : a;
  for (int d = 0; d < shorter.ndim(); ++d) {
    std::int64_t& size = result[d + result.ndim() - shorter.ndim()];
    if (size == 1) size = shorter[d];
    if (shorter[d] != size && shorter[d] != 1) {
      fail<IndexError>(op, "indices of shapes ", a, " and ", b, " do not broadcast");
    }
  }
  check_shape(op, result, 2 * sizeof(std::int64_t));
  return result;
}

DenseTensor make_keys(std::string_view op, std::span<const Ids<DenseTensor>> ids, const Dims& items,
                      const Dims& shape, bool check) {
  Device device;
  for (const Ids<DenseTensor>& along : ids) {
    check_has_storage(op, along.values);
    if (device.is_cpu()) device = along.values.device();
  }
  const std::int64_t count = items.product();
  const DenseTensor keys = zeros({count + 1}, DType::int64, device);
  for (std::size_t k = 0; k < ids.size() && count > 0; ++k) {
    const DenseTensor values = to(to(ids[k].values, device), DType::int64);
    run_key_kernel("index_keys", {keys, contiguous(expand(values, items))},
                   {shape[k], lowest_of(ids[k], shape[k])});
  }
  if (check && item(keys[count]).to<bool>()) throw_first_fault(op, ids, shape);
  return narrow(keys, 0, 0, count);
}

DenseTensor to_list(std::span<const std::int64_t> values, Device device) {
  const DenseTensor list = empty({std::ssize(values)}, DType::int64);
  std::copy(values.begin(), values.end(), list.data<std::int64_t>());
  return to(list, device);
}

std::vector<std::int64_t> from_list(const DenseTensor& list) {
  const DenseTensor host = to(list, Device::cpu());
  return {host.data<std::int64_t>(), host.data<std::int64_t>() + host.numel()};
}

}  // namespace detail
}  // namespace stridemesh
