#pragma once

#include <string>

#include <stridemesh/dist/layout/layout_spec.h>

namespace stridemesh {

/// Who holds what: the tensor as a grid of blocks, each with the ranks that hold it. "0,1" are
/// replicas, and "0+1" hold partial values. If more than two dims are sharded there are several
/// grids. The middle of a long list of blocks, grids or ranks is left out.
struct Picture {
  std::string text;  ///< Lines of ASCII, each with its newline.
  std::string svg;   ///< A complete SVG document.
};

/// Draws any layout. It does not communicate, and gives the same picture on every rank.
/// @code
/// const sm::Picture picture = sm::draw(x.dist_attr());
/// assert(picture.text.ends_with("\n") && picture.svg.find("<svg") != std::string::npos);
/// @endcode
Picture draw(const DistAttr& attr);
Picture draw(const LayoutSpec& spec);

}  // namespace stridemesh
