// draw(), and what a notebook shows of a tensor or a layout.

#include <stridemesh/dist/layout/picture.h>

#include "families.h"

namespace stridemesh::python {
namespace {

Picture picture_of(const DistTensor& x) { return draw(x.dist_attr()); }
Picture picture_of(const DistAttr& attr) { return draw(attr); }
Picture picture_of(const LayoutSpec& spec) { return draw(spec); }

/// print() adds the last newline.
std::string lines_of(const Picture& picture) {
  return picture.text.substr(0, picture.text.size() - 1);
}

template <class T>
void bind_draw() {
  const Scope own{nb::type<T>()};
  own.def_metadata<T>(
      "draw",
      "Draws which ranks hold which elements. It does not communicate, so one rank may call it\n"
      "alone, and it reads no values.\n\n"
      "Returns:\n"
      "    A Picture, which prints as text and which a notebook shows as an image.\n\n"
      "Example:\n"
      "    >>> def rows(ctx):\n"
      "    ...     return sm.zeros((6, 4), sm.ProcessMesh(ctx, 2), 'S0')[::-1].draw()\n"
      "    >>> print(sm.run_threads(2, rows)[0])\n"
      "    dim 0 \\ dim 1  | 0:4\n"
      "    0:3            | 1\n"
      "    3:6            | 0",
      [](const T& x) { return picture_of(x); });
  own.def_metadata<T>("_repr_html_", "", [](const T& x) {
    const nb::object heading = nb::module_::import_("html").attr("escape")(nb::repr(to_python(x)));
    return concat("<pre>", nb::str(heading).c_str(), "</pre>\n", picture_of(x).svg);
  });
}

}  // namespace

void bind_pictures(const Scopes& in) {
  const Scope own{nb::class_<Picture>(
      in.module, "Picture",
      "Who holds what: a tensor as a grid of blocks, each with the ranks that hold it.\n\n"
      "draw() makes one. '0,1' are replicas, and '0+1' hold partial values. If more than two dims\n"
      "are sharded there are several grids. The middle of a long list of blocks or ranks is left\n"
      "out. str() gives the text, and a notebook shows the image.")};
  own.property<Picture>("text", "The picture as lines of text.", lines_of);
  own.property<Picture>("svg", "The picture as a complete SVG document.",
                        [](const Picture& picture) { return picture.svg; });
  own.def_with_gil<Picture>("__repr__", "", lines_of);
  own.def_with_gil<Picture>("_repr_svg_", "", [](const Picture& picture) { return picture.svg; });
  bind_draw<DistTensor>();
  bind_draw<DistAttr>();
  bind_draw<LayoutSpec>();
}

}  // namespace stridemesh::python
