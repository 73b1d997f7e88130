#pragma once

// What a Picture shows, before it becomes text or SVG.

#include <string>
#include <vector>

#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

/// A dim, divided wherever its owners change.
struct DrawnDim {
  /// -1 for the single row of a vector, and for the row and the column of a scalar.
  int dim = -1;
  /// An empty one stands for those that are left out.
  std::vector<Range> blocks{{0, 1}};

  /// "dim 0"
  std::string title() const;
  /// "0:4"
  std::string label(std::size_t block) const;
};

struct DrawnBlock {
  std::string owners = "...";  ///< Such as "3", "0,1" or "0+1".
  int first_rank = -1;         ///< -1 where blocks are left out.
};

struct DrawnGrid {
  std::string title;  ///< Which blocks of the other sharded dims it is for.
  std::vector<std::vector<DrawnBlock>> rows;
};

struct OwnerMap {
  DrawnDim rows;
  DrawnDim columns;
  std::vector<DrawnGrid> grids;
  std::vector<std::string> notes;
  bool is_partial = false;
};

/// The size of the result is bounded, whatever the sizes of the tensor and the mesh.
OwnerMap map_owners(const Distribution& layout);

std::string owners_as_text(const OwnerMap& map);
std::string owners_as_svg(const OwnerMap& map);

}  // namespace stridemesh::detail
