#include <algorithm>

#include <stridemesh/dist/plan/collective_pattern.h>

namespace stridemesh::detail {
namespace {

/// The Splits of `layout` that `other` lacks.
std::vector<Split> splits_only_in(const Distribution& layout, const Distribution& other) {
  std::vector<Split> result;
  for (const Split& split : layout.splits) {
    const std::int64_t length = split.dim == Split::kHeldByOne ? 1 : layout.shape[split.dim];
    const auto same = [&](const Split& twin) { return same_owners(split, twin, length); };
    if (split.shard_bounds.parts() > 1 && std::ranges::none_of(other.splits, same)) {
      result.push_back(split);
    }
  }
  return result;
}

/// Whether the parts are equal and lie one after another in a contiguous shard without the Split.
bool has_equal_shards(const Distribution& layout, const Split& split) {
  if (split.dim == Split::kHeldByOne || split.period > 0 || split.step < 0) return false;
  const auto shares_dim = [&](const Split& other) {
    return other.dim == split.dim && other.shard_bounds.parts() > 1;
  };
  const std::vector<std::int64_t> sizes = split.part_sizes(layout.shape[split.dim]);
  return std::ranges::count_if(layout.splits, shares_dim) == 1 &&
         std::count(layout.shape.begin(), layout.shape.begin() + split.dim, 1) == split.dim &&
         std::ranges::count(sizes, sizes.front()) == split.shard_bounds.parts();
}

}  // namespace

std::vector<int> CollectivePattern::ranks_with(const ProcessMesh& mesh, int position) const {
  const int first = position - axes.offset_at(mesh, position);
  std::vector<int> ranks(axes.count(mesh));
  for (int k = 0; k < axes.count(mesh); ++k) {
    ranks[k] = mesh.ranks()[first + axes.offset_of(mesh, k)];
  }
  std::swap(ranks.front(), ranks[root]);
  return ranks;
}

std::optional<CollectivePattern> recognise_collective(const MoveSpec& spec, const Router& router) {
  const Distribution& from = spec.source.layout;
  const Distribution& to = spec.target.layout;
  if (from.mesh != to.mesh || spec.source.windows || spec.target.windows || spec.repeated.any() ||
      !router.new_partial_axes().empty()) {
    return std::nullopt;
  }
  const std::vector<Split> dropped = splits_only_in(from, to);
  const std::vector<Split> added = splits_only_in(to, from);
  const Axes& reduced = router.reduced_axes();
  if (reduced.empty() && dropped.size() == 1 && added.empty()) {
    const Split& split = dropped.front();
    if (split.dim == Split::kHeldByOne)
      return {{Collective::broadcast, split.axes, split.owner(0)}};
    if (has_equal_shards(from, split)) return {{Collective::all_gather, split.axes}};
  }
  if (!reduced.empty() && dropped.empty() && added.size() <= 1) {
    if (added.empty()) return {{Collective::all_reduce, reduced}};
    const Axes& axes = added.front().axes;
    const auto is_sharded_again = [&](int axis) { return axes.contains(axis); };
    if (std::ranges::all_of(reduced, is_sharded_again) &&
        axes.count(to.mesh) == router.partial_values() && has_equal_shards(to, added.front())) {
      return {{Collective::reduce_scatter, axes}};
    }
  }
  return std::nullopt;
}

std::string collective_name(Collective kind) {
  constexpr std::array kNames{"all-gather", "reduce-scatter", "all-reduce", "broadcast"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace stridemesh::detail
