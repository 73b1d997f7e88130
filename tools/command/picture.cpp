#include <algorithm>
#include <set>

#include <stridemesh/dense/error.h>
#include <stridemesh/tools/command/picture.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

using detail::concat;

constexpr int kMostDrawnRanks = 32;
constexpr std::size_t kMostBlocks = 16;  // Along one dim.
constexpr std::string_view kIndent = "    ";

/// A dim, divided wherever its owners change.
struct Blocks {
  int dim;
  std::vector<std::int64_t> bounds;

  std::size_t count() const { return bounds.size() - 1; }
  std::string name(std::size_t i) const { return concat(bounds[i], ":", bounds[i + 1]); }
};

/// Stops early once there are too many to draw.
Blocks find_blocks(const DistAttr& attr, int dim) {
  std::set<std::int64_t> bounds{0, attr.shape()[dim]};
  for (const int rank : attr.mesh().ranks()) {
    const IndexSet held = attr.held(rank, dim);
    for (auto run = held.next_run(); !run.empty() && bounds.size() <= kMostBlocks + 1;
         run = held.next_run(run.end)) {
      bounds.insert({run.begin, run.end});
    }
  }
  return {dim, {bounds.begin(), bounds.end()}};
}

/// The ranks that hold the element at `index`.
std::string owners_of(const DistAttr& attr, const Dims& index) {
  std::vector<int> owners = attr.mesh().ranks();
  std::erase_if(owners, [&](int rank) {
    for (int dim = 0; dim < index.ndim(); ++dim) {
      if (!attr.held(rank, dim).contains(index[dim])) return true;
    }
    return false;
  });
  return detail::join(owners, ",");
}

std::string draw_grid(const DistAttr& attr, const Blocks& rows, const Blocks& columns) {
  Table table{{concat("dim ", rows.dim, " \\ dim ", columns.dim)}};
  for (std::size_t j = 0; j < columns.count(); ++j)
    table[0].push_back(concat("| ", columns.name(j)));
  Dims index = Dims::filled(attr.shape().ndim(), 0);
  for (std::size_t i = 0; i < rows.count(); ++i) {
    table.push_back({rows.name(i)});
    index[rows.dim] = rows.bounds[i];
    for (std::size_t j = 0; j < columns.count(); ++j) {
      index[columns.dim] = columns.bounds[j];
      table.back().push_back(concat("| ", owners_of(attr, index)));
    }
  }
  return format_table(table, kIndent);
}

std::string draw_list(const DistAttr& attr) {
  Table table;
  for (const int rank : attr.mesh().ranks()) {
    table.push_back({concat("rank ", rank), format_held(attr, rank)});
  }
  return format_table(table, kIndent);
}

}  // namespace

std::string draw_owners(const DistAttr& attr) {
  if (attr.mesh().size() > kMostDrawnRanks || attr.shape().product() == 0) return "";
  std::vector<Blocks> dims;
  dims.reserve(attr.shape().size());
  for (int dim = 0; dim < attr.shape().ndim(); ++dim) dims.push_back(find_blocks(attr, dim));
  // Unsharded dims are left out, from the last one on, until two remain.
  for (std::size_t i = dims.size(); i-- > 0 && dims.size() > 2;) {
    if (dims[i].count() == 1) dims.erase(dims.begin() + static_cast<std::ptrdiff_t>(i));
  }
  const bool fits = dims.size() == 2 && std::max(dims[0].count(), dims[1].count()) <= kMostBlocks;
  return fits ? draw_grid(attr, dims[0], dims[1]) : draw_list(attr);
}

}  // namespace stridemesh::command
