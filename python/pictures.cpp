// draw(), and what a notebook shows of a tensor or a layout.

#include <stridemesh/dist/layout/picture.h>

#include "docstrings.h"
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
  own.def_metadata<T>("draw",
                      R"(
Draws which ranks hold which elements. It reads no values.
Returns: A `Picture`, which prints as text and which a notebook shows as an image.
Communicates: Nothing, so one rank may call it alone.
>>> print(sm.zeros((6, 4), mesh, 'S0')[::-1].draw())
dim 0 \ dim 1  | 0:4
0:3            | 1
3:6            | 0)",
                      [](const T& x) { return picture_of(x); });
  own.def_metadata<T>("_repr_html_", "", [](const T& x) {
    const nb::object heading = nb::module_::import_("html").attr("escape")(nb::repr(to_python(x)));
    return concat("<pre>", nb::str(heading).c_str(), "</pre>\n", picture_of(x).svg);
  });
}

}  // namespace

void bind_pictures(const Scopes& in) {
  const Scope own{nb::class_<Picture>(in.module, "Picture",
                                      docstring(R"(
A picture of who holds what: a tensor as a grid of blocks, each with the ranks that hold it.

`draw()` makes one. '0,1' are replicas, and '0+1' hold partial values. If more than two dims are
sharded there are several grids. The middle of a long list of blocks or ranks is left out. `str()`
gives the text, and a notebook shows the image.
>>> sm.zeros(4, mesh, 'S0').draw().svg.startswith('<svg')
True)")
                                          .c_str())};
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
