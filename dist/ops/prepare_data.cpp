#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>

namespace stridemesh {
namespace {

using detail::DistAccess;

constexpr std::string_view kPrepareData = "prepare_data";

/// Casting addends is not casting their sum, unless a float only gains digits.
void check_cast_commutes(const DistTensor& x, DType dtype) {
  const bool widens = is_floating_point(x.dtype()) && is_floating_point(dtype) &&
                      element_size(dtype) > element_size(x.dtype());
  if (dtype != x.dtype() && !widens && DistAccess::layout(x).is_pending()) {
    detail::fail<ValueError>(kPrepareData, "cannot cast the addends of a Partial tensor from ",
                             x.dtype(), " to ", dtype, "; call reshard() first");
  }
}

}  // namespace

DistTensor prepare_data(const DistTensor& x, const ArgNeeds& needs, TransformFlag flag) {
  const detail::Fit fit(x.dtype(), x.device(), x.memory_layout(), needs, flag);
  if (needs.access != Access::in) detail::check_writable(kPrepareData, x);
  detail::check_readable(kPrepareData, x);
  check_cast_commutes(x, fit.dtype);

  const bool all_copy = fit.dtype != x.dtype() || fit.device.type != x.device().type;
  const MemoryLayout order = fit.order.value_or(x.memory_layout());
  const DenseTensor shard =
      x.has_local() ? prepare_data(x.local(), needs, flag) : DenseTensor({}, fit.dtype, {}, {});
  if (all_copy) {
    const DistTensor copy = from_dense_shards(DistAccess::layout(x), shard, fit.device, order);
    return needs.access == Access::out ? copy : detail::recorded(kPrepareData, copy, x);
  }

  DistTensor result = x;
  detail::DistParts& parts = DistAccess::parts(result);
  parts.device = fit.device;
  if (x.has_local()) parts.local = shard;
  // Whether a shard is on the GPU that was asked for differs by rank.
  const bool some_may_move = flag.device && needs.device && !fit.device.is_cpu();
  if (!some_may_move && (!fit.order || parts.strides.is_contiguous(x.shape(), order))) {
    if (needs.layout && x.ndim() >= 3) parts.model.layout = order;
    detail::settle_shard(parts);
    return result;
  }
  parts.copied_view = detail::view_hash(x);
  parts.model = detail::Geometry::dense(x.shape(), order);
  parts.strides = fit.order ? detail::ShardStrides::dense(DistAccess::layout(x), order)
                            : detail::ShardStrides::unknown(x.ndim());
  parts.strides.blur_offset();
  parts.mirrored_bytes = -1;
  detail::settle_shard(parts);
  if (needs.access == Access::in) parts.local = parts.local.as_read_only();
  return result;
}

std::optional<DistTensor> prepare_data(const std::optional<DistTensor>& x, const ArgNeeds& needs,
                                       TransformFlag flag) {
  if (!x) return std::nullopt;
  return prepare_data(*x, needs, flag);
}

std::vector<DistTensor> prepare_data(const std::vector<DistTensor>& list, const ArgNeeds& needs,
                                     TransformFlag flag) {
  std::vector<DistTensor> prepared;
  prepared.reserve(list.size());
  for (const DistTensor& x : list) prepared.push_back(prepare_data(x, needs, flag));
  return prepared;
}

void write_back(const DistTensor& original, const DistTensor& prepared) {
  detail::check_writable("write_back", original);
  if (original.dist_attr() != prepared.dist_attr()) {
    detail::fail<ValueError>("write_back", prepared.dist_attr(), " was not prepared from ",
                             original.dist_attr());
  }
  if (original.has_local()) write_back(original.local(), prepared.local());
  detail::record_write("write_back", original, prepared);
}

}  // namespace stridemesh
