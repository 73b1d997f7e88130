#include <algorithm>
#include <cstdlib>

#include <stridemesh/dist/context_state.h>
#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/tensor_report.h>

namespace stridemesh {
namespace {

using detail::Distribution;
using detail::fail;
using detail::Geometry;
using detail::ShardStrides;
using detail::Split;
using detail::TensorReport;

constexpr std::string_view kOp = "from_local";

/// The size along `dim` of each part that `axes` tell apart. Ranks of one part must agree on it.
std::vector<std::int64_t> part_sizes(const ProcessMesh& mesh, const detail::Axes& axes, int dim,
                                     const std::vector<TensorReport>& shards) {
  std::vector<const TensorReport*> firsts(axes.count(mesh));
  std::vector<std::int64_t> sizes(firsts.size());
  for (int position = 0; position < mesh.size(); ++position) {
    const int part = axes.index_at(mesh, position);
    const TensorReport& own = shards[position];
    if (firsts[part] == nullptr) {
      firsts[part] = &own;
      sizes[part] = own.geometry.shape[dim];
    } else if (sizes[part] != own.geometry.shape[dim]) {
      fail<ValueError>(kOp, "ranks ", firsts[part]->rank, " and ", own.rank,
                       " hold the same part of dim ", dim, ", but their shards have shapes ",
                       firsts[part]->geometry.shape, " and ", own.geometry.shape);
    }
  }
  return sizes;
}

Distribution layout_of(const std::vector<TensorReport>& shards, const ProcessMesh& mesh,
                       const Placements& placements) {
  Placements plain = placements;
  for (Placement& placement : plain) {
    if (auto* shard = std::get_if<Shard>(&placement)) shard->sizes.reset();
  }
  Distribution layout = Distribution::from(kOp, mesh, shards.front().geometry.shape, plain);
  for (int d = 0; d < layout.shape.ndim(); ++d) {
    const auto split = std::find_if(layout.splits.begin(), layout.splits.end(),
                                    [&](const Split& s) { return s.dim == d; });
    const bool is_split = split != layout.splits.end();
    const detail::Cuts cuts =
        detail::Cuts::ragged(part_sizes(mesh, is_split ? split->axes : detail::Axes(), d, shards));
    layout.shape[d] = cuts.length();
    if (is_split) split->cuts = cuts;
  }
  const Distribution asked = Distribution::from(kOp, mesh, layout.shape, placements);
  for (std::size_t k = 0; k < layout.splits.size(); ++k) {
    Split& split = layout.splits[k];
    const auto has_sizes = [&](int axis) { return placements[axis] != plain[axis]; };
    if (asked.splits[k].cuts == split.cuts) {
      split = asked.splits[k];
    } else if (std::any_of(split.axes.begin(), split.axes.end(), has_sizes)) {
      fail<ValueError>(kOp, "the shards have sizes ",
                       detail::join(split.part_sizes(layout.shape[split.dim]), ","), " on dim ",
                       split.dim, ", not those of '", placements, "'");
    }
  }
  return layout;
}

/// Strides for one rank that allow the same views as these shards do: dims in the order that they
/// have in `sample`, with a gap wherever shards cannot merge them.
Geometry model_for(const Distribution& layout, const ShardStrides& strides,
                   const Geometry& sample) {
  Geometry model{layout.shape, sample.strides, 0, sample.layout};
  std::int64_t span = 1;
  int inner = -1;
  for (const std::int64_t dim : dims_by_stride(model)) {
    const auto d = static_cast<int>(dim);
    const bool adjoins = inner < 0 ? strides.has_unit_stride(d) : strides.merges(d, inner);
    model.strides[d] = adjoins ? span : 2 * span;
    span = model.strides[d] * model.shape[d];
    inner = d;
  }
  return model;
}

/// Fills in all that follows from the shards' strides.
void describe_strides(detail::DistParts& parts, const std::vector<TensorReport>& reports) {
  const Distribution& layout = detail::DistAccess::layout(parts);
  const Geometry& first = reports.front().geometry;
  std::vector<Geometry> shards;
  for (const TensorReport& report : reports) {
    if (report.geometry.numel() > 0) shards.push_back(report.geometry);
  }
  if (shards.empty()) return;
  const auto all = [&](auto holds) { return std::all_of(shards.begin(), shards.end(), holds); };

  if (parts.mirrored_bytes >= 0 && all([&](const Geometry& shard) { return shard == first; })) {
    parts.model = first;
    parts.strides = ShardStrides::common_to(layout, shards);
    parts.mirrored_bytes = INT64_MAX;
    for (const TensorReport& report : reports) {
      parts.mirrored_bytes = std::min(parts.mirrored_bytes, report.storage_bytes);
    }
    return;
  }
  parts.mirrored_bytes = -1;
  if (all([&](const Geometry& shard) { return shard.is_contiguous(first.layout); })) {
    parts.strides.set_offsets(shards);
    return;
  }
  parts.strides = ShardStrides::common_to(layout, shards);
  parts.model = model_for(
      layout, parts.strides,
      *std::max_element(shards.begin(), shards.end(), [](const Geometry& a, const Geometry& b) {
        return a.numel() < b.numel();
      }));
  if (!all([](const Geometry& shard) { return !shard.overlaps_itself(); })) {
    parts.local = parts.local.as_read_only();
  }
}

}  // namespace

DistTensor from_local(const DenseTensor& shard, const ProcessMesh& mesh,
                      const Placements& placements) {
  const std::vector<TensorReport> by_rank = detail::exchange_reports(kOp, shard, mesh, placements);
  std::vector<TensorReport> shards;
  for (const int rank : mesh.ranks()) {
    shards.push_back(by_rank[rank]);
    check_agrees(kOp, shards.front(), shards.back());
  }
  const TensorReport& first = shards.front();
  const Distribution layout = layout_of(shards, mesh, placements);
  detail::check_shape(kOp, layout.shape, element_size(first.dtype));
  if (!layout.partial.empty()) detail::check_reducible(kOp, layout.reduce, first.dtype);

  const bool is_member = mesh.position() >= 0;
  const Device outside = mesh.context().state().own_device(first.device);
  DistTensor result =
      detail::from_dense_shards(layout, is_member ? shard : DenseTensor({}, first.dtype, {}, {}),
                                is_member ? shard.device() : outside, first.geometry.layout);
  detail::DistParts& parts = detail::DistAccess::parts(result);
  if (std::any_of(shards.begin(), shards.end(), [](const auto& s) { return s.read_only; })) {
    parts.local = parts.local.as_read_only();
  }
  describe_strides(parts, shards);
  return result;
}

}  // namespace stridemesh
