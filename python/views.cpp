#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/op_def.h>

#include "families.h"

namespace stridemesh::python {
namespace {

template <class T>
T view_as_asked(const T& x, nb::handle shape) {
  PyObject* raw = shape.ptr();
  const bool is_shape = PyIndex_Check(raw) != 0 || (has_iter(shape) && !PyUnicode_Check(raw));
  const auto view_as = [&](const auto& wanted) {
    const WithoutGil released;  // A snapshot waits for other ranks.
    return view(x, wanted);
  };
  return is_shape ? view_as(convert<Dims>("view", "shape", shape))
                  : view_as(convert<DType>("view", "shape", shape));
}

template <class T>
std::vector<T> split_as_asked(const T& x, nb::handle sizes, Int dim) {
  if (is_integer_like(sizes)) return split(x, convert<Int>("split", "sizes", sizes), dim);
  return split(x, convert<std::vector<Int>>("split", "sizes", sizes), dim);
}

const char* doc_of(std::string_view op) { return find_op(op).doc.c_str(); }

/// These take less time than the reading of an OpDef's arguments, so they are bound by their types.
void bind_quick_views(const Scope& ops) {
  ops.def_with_gil<Tensor, Int, Int, Int>("narrow(x, dim, start, length)", doc_of("narrow"),
                                          [](const auto&... args) { return narrow(args...); });
  ops.def_with_gil<Tensor, Int, Int>("select(x, dim, index)", doc_of("select"),
                                     [](const auto&... args) { return select(args...); });
  ops.def_with_gil<Tensor, Dims>("flip(x, *dims)", doc_of("flip"),
                                 [](const auto&... args) { return flip(args...); });
  ops.def_with_gil<Tensor, Dims>("permute(x, *dims)", doc_of("permute"),
                                 [](const auto&... args) { return permute(args...); });
  ops.def_with_gil<Tensor, Int, Int>("transpose(x, dim0, dim1)", doc_of("transpose"),
                                     [](const auto&... args) { return transpose(args...); });
  ops.def_with_gil<Tensor, Dims>("expand(x, *shape)", doc_of("expand"),
                                 [](const auto&... args) { return expand(args...); });
  ops.def_with_gil<Tensor, Int>("unsqueeze(x, dim)", doc_of("unsqueeze"),
                                [](const auto&... args) { return unsqueeze(args...); });
  ops.def_with_gil<Tensor, std::optional<Dims>>("squeeze(x, dim=None)", doc_of("squeeze"),
                                                [](const auto& x, const std::optional<Dims>& dims) {
                                                  return dims ? squeeze(x, *dims) : squeeze(x);
                                                });
  ops.def<Tensor, Int, Int, Int>("diagonal(x, offset=0, dim1=0, dim2=1)", doc_of("diagonal"),
                                 [](const auto&... args) { return diagonal(args...); });
  ops.def<Tensor, Dims>("reshape(x, *shape)", doc_of("reshape"),
                        [](const auto&... args) { return reshape(args...); });
  ops.def<Tensor, Int, Int>("flatten(x, start_dim=0, end_dim=-1)", doc_of("flatten"),
                            [](const auto&... args) { return flatten(args...); });
}

}  // namespace

void bind_views(const Scopes& in) {
  const Scope& ops = in.ops;
  bind_quick_views(ops);
  in.methods.property<Tensor>("T", "A view with all dims in reverse order.",
                              [](const auto& x) { return transpose(x); });
  in.methods.property<Tensor>("mT", "A view with the last two dims swapped.",
                              [](const auto& x) { return transpose(x, -2, -1); });
  ops.def_with_gil<Tensor, nb::handle, Int>(
      "split(x, sizes: _Dims, dim=0)", "Views along `dim`, all of one size or of the listed sizes.",
      [](const auto& x, nb::handle sizes, Int dim) {
        return Tuple<TypeOf<decltype(x)>>{split_as_asked(x, sizes, dim)};
      });
  ops.def_with_gil<Tensor, nb::handle>(
      "view(x, *shape: _Dims | _DType)",
      "The same elements in another shape, or the same bytes as another dtype.\n"
      "Raises where one rank has no such view. Where only the mesh has none, it is a read-only "
      "copy.",
      [](const auto& x, nb::handle shape) { return view_as_asked(x, shape); });
  for (const bool is_real : {true, false}) {
    const char* name = is_real ? "real" : "imag";
    const char* doc = is_real ? "A view of the real parts." : "A view of the imaginary parts.";
    const auto part = [is_real](const auto& x) {
      const WithoutGil released;
      return is_real ? real(x) : imag(x);
    };
    in.functions.def_with_gil<Tensor>(concat(name, "(x)"), doc, part);
    in.methods.data_property<Tensor>(name, doc, part);
  }
}

}  // namespace stridemesh::python
