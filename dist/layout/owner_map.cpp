#include <algorithm>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/layout/owner_map.h>

namespace stridemesh::detail {
namespace {

constexpr std::size_t kMostDrawnBlocks = 16;  // Along one dim. With more, half as many are drawn.
constexpr std::size_t kMostDrawnGrids = 8;
constexpr int kMostListedRanks = 4;

/// The indices of `dim` that have the same owners as `index`.
IndexSet held_alike(const Distribution& layout, int dim, std::int64_t index) {
  IndexSet set({0, layout.shape[dim]});
  for (const Split& split : layout.splits) {
    if (split.dim == dim) split.keep_owned(split.owner(index), set);
  }
  return set;
}

Range last_block(const Distribution& layout, int dim) {
  const std::int64_t length = layout.shape[dim];
  const IndexSet set = held_alike(layout, dim, length - 1);
  Range starts{0, length - 1};  // Bisects for the first index from which the set has no hole.
  while (!starts.empty()) {
    const std::int64_t middle = starts.begin + starts.size() / 2;
    if (set.size() - set.count_below(middle) == length - middle) {
      starts.end = middle;
    } else {
      starts.begin = middle + 1;
    }
  }
  return {starts.begin, length};
}

DrawnDim divide_dim(const Distribution& layout, int dim) {
  std::vector<Range> blocks;
  for (std::int64_t at = 0; at < layout.shape[dim]; at = blocks.back().end) {
    if (blocks.size() == kMostDrawnBlocks) {
      blocks.resize(kMostDrawnBlocks / 2);
      blocks.insert(blocks.end(), {Range{}, last_block(layout, dim)});
      break;
    }
    blocks.push_back(held_alike(layout, dim, at).next_run(at));
  }
  return {dim, blocks};
}

template <class Item>
std::string short_list(int count, std::string_view separator, const Item& item) {
  std::vector<std::string> items;
  const bool is_long = count > kMostListedRanks;
  items.reserve(kMostListedRanks);
  for (int i = 0; i < (is_long ? 2 : count); ++i) items.push_back(item(i));
  if (is_long) items.insert(items.end(), {"...", item(count - 1)});
  return join(items, separator);
}

DrawnBlock block_at(const Distribution& layout, const Dims& index) {
  const ProcessMesh& mesh = layout.mesh;
  int first = 0;
  for (const Split& split : layout.splits) {
    const std::int64_t at = split.dim == Split::kHeldByOne ? 0 : index[split.dim];
    first += split.axes.offset_of(mesh, split.owner(at));
  }
  const Axes copies = layout.replicated_axes();
  const bool is_sum = layout.reduce == ReduceOp::sum;
  const auto replica = [&](int copy) {
    const int position = first + copies.offset_of(mesh, copy);
    const std::string terms =
        short_list(layout.partial.count(mesh), is_sum ? "+" : ",", [&](int term) {
          return concat(mesh.ranks()[position + layout.partial.offset_of(mesh, term)]);
        });
    return is_sum || !layout.is_pending() ? terms : concat(layout.reduce, "(", terms, ")");
  };
  return {short_list(copies.count(mesh), layout.is_pending() ? ", " : ",", replica),
          mesh.ranks()[first]};
}

/// `index` gives the place in the dims that are neither rows nor columns.
DrawnGrid fill_grid(const Distribution& layout, const OwnerMap& map, Dims index) {
  DrawnGrid grid;
  for (const Range& row : map.rows.blocks) {
    grid.rows.emplace_back();
    if (map.rows.dim >= 0) index[map.rows.dim] = row.begin;
    for (const Range& column : map.columns.blocks) {
      if (map.columns.dim >= 0) index[map.columns.dim] = column.begin;
      grid.rows.back().push_back(row.empty() || column.empty() ? DrawnBlock()
                                                               : block_at(layout, index));
    }
  }
  return grid;
}

/// Adds a grid for each combination of the blocks of `outer`, as far as there is room.
void add_grids(const Distribution& layout, const std::vector<DrawnDim>& outer, OwnerMap& map) {
  std::size_t count = 1;
  for (const DrawnDim& dim : outer) count *= dim.blocks.size();
  // The gap in a long dim comes after these, so none of them is for a gap.
  static_assert(kMostDrawnGrids <= kMostDrawnBlocks / 2);
  for (std::size_t number = 0; number < std::min(count, kMostDrawnGrids); ++number) {
    Dims index = Dims::filled(layout.shape.ndim(), 0);
    std::vector<std::string> places;
    std::size_t stride = count;
    for (const DrawnDim& dim : outer) {
      stride /= dim.blocks.size();
      const std::size_t block = number / stride % dim.blocks.size();
      index[dim.dim] = dim.blocks[block].begin;
      places.push_back(concat(dim.title(), " at ", dim.label(block)));
    }
    map.grids.push_back(fill_grid(layout, map, index));
    map.grids.back().title = join(places);
  }
  if (count > kMostDrawnGrids) {
    map.notes.push_back(concat("Only the first ", kMostDrawnGrids, " grids are drawn."));
  }
}

void explain_owners(const Distribution& layout, std::vector<std::string>& notes) {
  const ProcessMesh& mesh = layout.mesh;
  if (layout.is_pending()) {
    notes.push_back(
        concat("A block's value is the ", layout.reduce, " of its ranks' partial values."));
  }
  if (layout.replicated_axes().count(mesh) > 1) {
    const bool commas_are_clear = !layout.is_pending() || layout.reduce == ReduceOp::sum;
    notes.emplace_back(commas_are_clear ? "Commas separate replicas."
                                        : "The groups of a block are replicas.");
  }
  std::vector<int> idle;
  for (int position = 0; position < mesh.size(); ++position) {
    if (!layout.is_present(position) || layout.local_shape(position).product() == 0) {
      idle.push_back(mesh.ranks()[position]);
    }
  }
  if (idle.empty()) return;
  const std::string ranks =
      short_list(static_cast<int>(idle.size()), ",", [&](int i) { return concat(idle[i]); });
  notes.push_back(idle.size() == 1 ? concat("Rank ", ranks, " holds nothing.")
                                   : concat(idle.size(), " ranks hold nothing: ", ranks, "."));
}

}  // namespace

std::string DrawnDim::title() const { return dim < 0 ? "" : concat("dim ", dim); }

std::string DrawnDim::label(std::size_t block) const {
  if (dim < 0) return "";
  return blocks[block].empty() ? "..." : concat(blocks[block].begin, ":", blocks[block].end);
}

OwnerMap map_owners(const Distribution& layout) {
  OwnerMap map;
  if (layout.shape.product() == 0) {
    map.notes.emplace_back("The tensor has no elements.");
    return map;
  }
  std::vector<DrawnDim> dims;
  dims.reserve(layout.shape.size());
  for (int dim = 0; dim < layout.shape.ndim(); ++dim) dims.push_back(divide_dim(layout, dim));
  // Undivided dims are left out, from the last one on, until two remain.
  std::vector<int> left_out;
  for (int dim = layout.shape.ndim(); dim-- > 0 && dims.size() > 2;) {
    if (dims[dim].blocks.size() > 1) continue;
    left_out.insert(left_out.begin(), dim);
    dims.erase(dims.begin() + dim);
  }
  if (!left_out.empty()) {
    map.notes.push_back(concat("Each block has all of ", left_out.size() == 1 ? "dim " : "dims ",
                               join(left_out), "."));
  }
  for (DrawnDim* side : {&map.columns, &map.rows}) {
    if (dims.empty()) break;
    *side = dims.back();
    dims.pop_back();
  }
  map.is_partial = layout.is_pending();
  add_grids(layout, dims, map);
  explain_owners(layout, map.notes);
  return map;
}

}  // namespace stridemesh::detail
