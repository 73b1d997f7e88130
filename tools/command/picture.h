#pragma once

#include <string>

#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::command {

/// Who holds what, as lines of text: a grid of blocks where the shard boundaries allow one, or else
/// a line for each rank. Empty for a mesh that is too large to draw.
std::string draw_owners(const DistAttr& attr);

}  // namespace stridemesh::command
