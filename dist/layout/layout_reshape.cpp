// Note [Reshaping a Split]
//
// A Split is carried through its reshape group in two moves. First the group's dims are merged
// into one: each index stretches over the dims inside it, and the pattern repeats over the dims
// outside it. Then the new dims are peeled off from the outside. The Split stays on the dim that
// is peeled if every row below it has one owner, and moves inward if it repeats in every row.
//
// Each step is O(1) while the shard boundaries line up with the Split's step and offset. When they
// do not, as after some slices, the step is tried again on a table of the parts that are left.

#include <algorithm>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/layout/reshape_groups.h>

namespace stridemesh::detail {
namespace {

bool boundaries_divide_by(const Split& split, std::int64_t positions) {
  return split.shard_bounds.alignment() * split.unit % positions == 0;
}

/// Turns each index of a dim of `length` into `inner` indices.
void stretch(Split& split, std::int64_t length, std::int64_t inner) {
  if (inner == 1) return;
  // An index takes over all positions up to the next one, so the dim must not end between the two.
  const bool ends_on_a_step = split.shard_bounds.length() * split.unit % split.step == 0;
  if (!ends_on_a_step || !boundaries_divide_by(split, std::abs(split.step))) {
    split = split.tabulated(length);
  }
  const std::int64_t cell = std::abs(split.step);
  const std::int64_t first = floor_div(split.offset, cell) * cell;
  split.offset = split.step > 0 ? first * inner : (first + cell) * inner - 1;
  split.period *= inner;
  split.unit *= inner;
  split.simplify(length * inner);
}

/// Repeats a dim of `length` `times` over. Fails if it ends in the middle of a period.
bool repeat(Split& split, std::int64_t length, std::int64_t times) {
  if (times == 1) return true;
  if (split.period > 0) return split.step * length % split.period == 0;
  const std::int64_t highest = std::max(split.offset, split.offset + split.step * (length - 1));
  if (highest >= std::abs(split.step) * length) split = split.tabulated(length);
  split.period = std::abs(split.step) * length;
  split.simplify(length * times);
  return true;
}

/// Whether rows of `row` indices start where the shard boundaries, or the period, could fall.
bool rows_in_phase(const Split& split, std::int64_t row) {
  const std::int64_t cell = std::abs(split.step);
  const std::int64_t phase = floor_mod(split.offset, cell * row) / cell;
  return split.period % (cell * row) == 0 && phase == (split.step > 0 ? 0 : row - 1);
}

bool rows_have_one_owner(const Split& split, std::int64_t row) {
  return row == 1 || split.shard_bounds.alignment() == 0 ||
         (rows_in_phase(split, row) && boundaries_divide_by(split, std::abs(split.step) * row));
}

/// Gives each row to the part that holds most of it.
ShardBounds rounded_to_rows(const ShardBounds& shard_bounds, std::int64_t row) {
  std::vector<std::int64_t> sizes(shard_bounds.parts());
  for (int part = 0; part < shard_bounds.parts(); ++part) {
    const Range range = shard_bounds.range_of(part);
    sizes[part] += std::max<std::int64_t>(range.end / row - ceil_div(range.begin, row), 0) * row;
    // A row that several parts share is settled by the first of them.
    const Range shared{range.end / row * row, range.end / row * row + row};
    if (range.end % row == 0 || range.begin > shared.begin) continue;
    int winner = part;
    std::int64_t most = 0;
    for (int other = part; other <= shard_bounds.part_of(shared.end - 1); ++other) {
      const Range own = shard_bounds.range_of(other);
      const std::int64_t share = std::min(own.end, shared.end) - std::max(own.begin, shared.begin);
      if (share > most) {
        most = share;
        winner = other;
      }
    }
    sizes[winner] += row;
  }
  return ShardBounds::ragged(sizes);
}

bool merge_group(Split& split, const Dims& shape, const ReshapeGroup& group) {
  std::int64_t inner = 1;
  for (const std::int64_t d : group.from) inner *= d > split.dim ? shape[d] : 1;
  const std::int64_t length = shape[split.dim] * inner;
  stretch(split, shape[split.dim], inner);
  return repeat(split, length, group.size / length);
}

bool peel_group(Split& split, const Dims& shape, const ReshapeGroup& group, bool may_round) {
  std::int64_t length = group.size;
  for (const std::int64_t d : group.to) {
    const std::int64_t row = length / shape[d];
    if (split.period > 0 && split.step * row % split.period == 0) {
      length = row;
      split.simplify(length);
      continue;
    }
    const bool fits = rows_have_one_owner(split, row);
    if (!fits) split = split.tabulated(length);
    if (!fits && !rows_have_one_owner(split, row)) {
      if (!may_round || !rows_in_phase(split, row)) return false;
      const ShardBounds rounded = rounded_to_rows(split.shard_bounds, row);
      // A few long rows would pile the tensor up on as few ranks.
      if (rounded.largest_part() > 2 * split.shard_bounds.largest_part()) return false;
      split.shard_bounds = rounded;
    }
    split.dim = static_cast<int>(d);
    split.slice({0, shape[d], row});
    return true;
  }
  return false;
}

bool reshape_splits(Distribution& layout, const Dims& shape, bool may_round) {
  if (shape == layout.shape) return true;
  if (shape.product() == 0) {
    const auto has_dim = [](const Split& split) { return split.dim != Split::kHeldByOne; };
    layout.splits.erase(std::remove_if(layout.splits.begin(), layout.splits.end(), has_dim),
                        layout.splits.end());
    layout.shape = shape;
    return true;
  }
  for (int d = 0; d < layout.shape.ndim(); ++d) {
    if (layout.shape[d] == 1) try_unsplit(layout, d);
  }
  const ReshapeGroups groups = reshape_groups(layout.shape, shape);
  for (Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne) continue;
    std::size_t own = 0;
    while (groups[own].from.back() < split.dim) ++own;
    const ReshapeGroup& group = groups[own];
    if (merge_group(split, layout.shape, group) && peel_group(split, shape, group, may_round)) {
      continue;
    }
    if (!may_round) return false;
    // No sharding keeps much in place, so take a balanced one: on the innermost dim that is long
    // enough.
    std::int64_t best = group.to.front();
    for (const std::int64_t d : group.to) {
      if (shape[d] >= std::min<std::int64_t>(shape[best], split.shard_bounds.parts())) best = d;
    }
    split = Split::even(layout.mesh, split.axes, static_cast<int>(best), shape[best]);
  }
  layout.shape = shape;
  return true;
}

}  // namespace

bool try_reshape_in_place(Distribution& layout, const Dims& shape) {
  return reshape_splits(layout, shape, false);
}

std::optional<Distribution> try_reshape(const Distribution& layout, const Dims& shape) {
  Distribution result = layout;
  if (!try_reshape_in_place(result, shape)) return std::nullopt;
  return result;
}

Distribution nearest_reshape(const Distribution& layout, const Dims& shape) {
  Distribution result = layout;
  reshape_splits(result, shape, true);
  return result;
}

}  // namespace stridemesh::detail
