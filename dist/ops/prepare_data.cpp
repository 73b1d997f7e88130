#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/transform/autograd/graph.h>

namespace stridemesh {
namespace {

using detail::DistAccess;

constexpr std::string_view kPrepareData = "prepare_data";

/// Casting partial values is not casting their sum, unless a float only gains digits.
void check_cast_commutes(const DistTensor& x, DType dtype) {
  const bool widens = is_floating_point(x.dtype()) && is_floating_point(dtype) &&
                      element_size(dtype) > element_size(x.dtype());
  if (dtype != x.dtype() && !widens && DistAccess::layout(x).is_pending()) {
    detail::fail<ValueError>(kPrepareData,
                             "cannot cast the partial values of a Partial tensor from ", x.dtype(),
                             " to ", dtype, "; call reshard() first");
  }
}

/// x with `prepared` for its shard. With `may_be_copy`, some ranks may have copied one that fitted.
DistTensor with_prepared_shard(const DistTensor& x, const DenseTensor& prepared,
                               const ArgNeeds& needs, TransformFlag flag, bool may_be_copy) {
  const detail::Fit fit(x.dtype(), x.device(), x.memory_layout(), needs, flag);
  check_cast_commutes(x, fit.dtype);
  const bool all_copy = fit.dtype != x.dtype() || fit.device.type != x.device().type;
  const MemoryLayout order = fit.order.value_or(x.memory_layout());
  const DenseTensor shard = x.has_local() ? prepared : DenseTensor({}, fit.dtype, {}, {});
  if (all_copy) {
    DistTensor copy = from_dense_shards(DistAccess::layout(x), shard, fit.device, order);
    if (needs.access == Access::out) return copy;
    return detail::with_gradient(kPrepareData, detail::recorded(kPrepareData, copy, x), x);
  }

  DistTensor result = x;
  detail::DistParts& parts = DistAccess::parts(result);
  parts.device = fit.device;
  if (x.has_local()) parts.local = shard;
  // Whether a shard is on the GPU that was asked for differs by rank.
  const bool some_may_move = may_be_copy || (flag.device && needs.device && !fit.device.is_cpu());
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
  // It keeps the history of x, but not its storage.
  return detail::with_gradient(kPrepareData, result.detach(), x);
}

void check_prepared_argument(const DistTensor& x, const ArgNeeds& needs) {
  if (needs.access != Access::in) detail::check_writable(kPrepareData, x);
  detail::check_readable(kPrepareData, x);
}

}  // namespace

DistTensor prepare_data(const DistTensor& x, const ArgNeeds& needs, TransformFlag flag) {
  check_prepared_argument(x, needs);
  return with_prepared_shard(x, prepare_data(x.local(), needs, flag), needs, flag, false);
}

std::vector<DistTensor> prepare_data(std::span<const DistTensor> args,
                                     std::span<const ArgNeeds> needs, TransformFlag flag) {
  detail::check_one_each(kPrepareData, args.size(), needs.size(), "needs");
  std::vector<DenseTensor> shards;
  shards.reserve(args.size());
  bool has_output = false;
  for (std::size_t i = 0; i < args.size(); ++i) {
    check_prepared_argument(args[i], needs[i]);
    shards.push_back(args[i].local());
    has_output = has_output || needs[i].access != Access::in;
  }
  shards = prepare_data(shards, needs, flag);
  std::vector<DistTensor> prepared;
  prepared.reserve(args.size());
  for (std::size_t i = 0; i < args.size(); ++i) {
    const bool may_be_copy = has_output && needs[i].access == Access::in;
    const DistTensor x = with_prepared_shard(args[i], shards[i], needs[i], flag, may_be_copy);
    prepared.push_back(may_be_copy ? x.as_read_only() : x);
  }
  return prepared;
}

void write_back(const DistTensor& original, const DistTensor& prepared) {
  detail::check_writable("write_back", original);
  if (original.dist_attr() != prepared.dist_attr()) {
    detail::fail<ValueError>("write_back", prepared.dist_attr(), " was not prepared from ",
                             original.dist_attr());
  }
  if (detail::is_recorded(prepared)) return void(copy_(original, prepared));
  if (original.has_local()) write_back(original.local(), prepared.local());
  detail::record_write("write_back", original, prepared);
}

}  // namespace stridemesh
