#include <numeric>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/indexing/ragged.h>
#include <stridemesh/dist/ops/indexing/requests.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/transform/creation.h>

namespace stridemesh {
namespace detail {
namespace {

/// The same ranks, each with one interval of dim 0 and all of the other dims.
Distribution sharded_only_on_dim0(Distribution layout) {
  bool shards_others = false;
  for (Split& split : layout.splits) {
    shards_others = shards_others || (split.dim > 0 && split.shard_bounds.parts() > 1);
  }
  if (!shards_others) {
    const Dims shape = layout.shape;
    layout = along_dim0(layout);
    layout.shape = shape;
    return in_intervals(layout);
  }
  for (Split& split : layout.splits) split.dim = std::min(split.dim, 0);
  return layout.balanced();
}

}  // namespace

Distribution in_intervals(const Distribution& layout) {
  int splits = 0;
  for (const Split& split : layout.splits) {
    if (split.dim == 0 && (++splits > 1 || split.period > 0)) return layout.balanced();
  }
  return layout;
}

Distribution with_counted_rows(std::string_view op, Distribution layout, std::int64_t count) {
  const ProcessMesh& mesh = layout.mesh;
  layout.shape[0] = count;
  if (layout.splits.empty() && mesh.size() == mesh.context().world_size()) return layout;

  const std::vector<std::string> counts =
      all_gather_bytes(mesh.context().state().comm(), op, std::to_string(count));
  const auto split = std::find_if(layout.splits.begin(), layout.splits.end(),
                                  [](const Split& candidate) { return candidate.dim == 0; });
  const Axes axes = split == layout.splits.end() ? Axes() : split->axes;
  std::vector<std::int64_t> sizes(axes.count(mesh));
  for (int position = 0; position < mesh.size(); ++position) {
    if (!layout.is_present(position)) continue;
    sizes[axes.index_at(mesh, position)] = std::stoll(counts[mesh.ranks()[position]]);
  }
  const std::int64_t total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  layout.shape[0] = total;
  if (split != layout.splits.end()) {
    const bool is_flipped = split->step < 0;
    *split = {axes, 0, ShardBounds::ragged(sizes), is_flipped ? total - 1 : 0, is_flipped ? -1 : 1};
    split->simplify(total);
  }
  return layout;
}

Distribution along_dim0(const Distribution& layout) {
  Distribution result{layout.mesh, {layout.shape[0]}};
  for (const Split& split : layout.splits) {
    if (split.dim <= 0) result.splits.push_back(split);
  }
  return result;
}

CountedMask<DistTensor> IndexOps<DistTensor>::count_mask(std::string_view op, const T& x,
                                                         const T& mask) {
  const Distribution layout = mask.mesh() == x.mesh()
                                  ? sharded_only_on_dim0(DistAccess::layout(mask).reduced())
                                  : Distribution{x.mesh(), mask.shape()};
  const DistTensor sharded = aligned(op, mask, layout, DType::bool_);
  if (!layout.splits.empty()) check_same_tensor(op, sharded);
  std::optional<MaskKeys> own;
  std::int64_t first_key = 0;
  if (sharded.has_local()) {
    own.emplace(sharded.local());
    first_key = layout.held(x.mesh().position(), 0).bounds().begin *
                Geometry::dense(layout.shape).strides[0];
  }
  const std::int64_t count = own ? own->count() : 0;
  return {layout, with_counted_rows(op, along_dim0(layout), count), std::move(own), first_key};
}

CountedMask<DistTensor> IndexOps<DistTensor>::count_mask(std::string_view op, const T& x,
                                                         const DenseTensor& mask) {
  check_has_storage(op, mask);
  MaskKeys own(mask);
  return {{x.mesh(), mask.shape()}, {x.mesh(), {own.count()}}, std::move(own), 0};
}

}  // namespace detail

DistTensor nonzero(const DistTensor& x) {
  constexpr std::string_view kOp = "nonzero";
  if (x.ndim() == 0) return clone(narrow(nonzero(unsqueeze(x, 0)), 1, 0, 0));
  detail::Distribution layout =
      detail::sharded_only_on_dim0(detail::DistAccess::layout(x).reduced());
  const DistTensor mask = detail::aligned(kOp, x, layout, DType::bool_);

  if (!layout.splits.empty()) detail::check_same_tensor(kOp, mask);

  DenseTensor found({}, DType::int64, {0}, {1});
  if (mask.has_local()) {
    found = nonzero(mask.local());
    const std::int64_t first = layout.held(x.mesh().position(), 0).bounds().begin;
    const DenseTensor rows = select(found, 1, 0);
    detail::combine_into(
        rows, rows, expand(full({}, first, DType::int64, x.device()), rows.shape()), ReduceOp::sum);
  }
  layout.shape = {0, x.ndim()};
  layout = detail::with_counted_rows(kOp, layout, found.size(0));
  return detail::recorded(kOp, detail::from_dense_shards(layout, found, x.device()), mask);
}

}  // namespace stridemesh
