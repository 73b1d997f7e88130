#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/op_def.h>

#include "docstrings.h"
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

std::string doc_of(std::string_view op) { return op_doc(detail::builtin_op(op)); }

constexpr const char* kRealDoc = R"(
Returns the real parts of the elements.
x: The input tensor.
Returns: A tensor of the shape of `x`. If `x` is not complex, it has the values of `x`.
Aliases: The result is a view of `x`, unless `as_real()` would give a read-only copy.
Communicates: Only to make such a copy.
>>> sm.real([1 + 2j, 3 - 4j]).numpy()
array([1., 3.]))";

constexpr const char* kImagDoc = R"(
Returns the imaginary parts of complex elements.
x: A tensor of complex numbers.
Returns: A tensor of floats in the shape of `x`.
Aliases: The result is a view of `x`, unless `as_real()` would give a read-only copy.
Communicates: Only to make such a copy.
TypeError: `x` is not complex.
>>> sm.imag([1 + 2j, 3 - 4j]).numpy()
array([ 2., -4.]))";

/// These take less time than the reading of an OpDef's arguments, so they are bound by their types.
void bind_quick_views(const Scope& ops) {
  ops.def_with_gil<Tensor, Int, Int, Int>("narrow(x, dim, start, length)", doc_of("narrow").c_str(),
                                          [](const auto&... args) { return narrow(args...); });
  ops.def_with_gil<Tensor, Int, Int>("select(x, dim, index)", doc_of("select").c_str(),
                                     [](const auto&... args) { return select(args...); });
  ops.def_with_gil<Tensor, Dims>("flip(x, *dims)", doc_of("flip").c_str(),
                                 [](const auto&... args) { return flip(args...); });
  ops.def_with_gil<Tensor, Dims>("permute(x, *dims)", doc_of("permute").c_str(),
                                 [](const auto&... args) { return permute(args...); });
  ops.def_with_gil<Tensor, Int, Int>("transpose(x, dim0, dim1)", doc_of("transpose").c_str(),
                                     [](const auto&... args) { return transpose(args...); });
  ops.def_with_gil<Tensor, Dims>("expand(x, *shape)", doc_of("expand").c_str(),
                                 [](const auto&... args) { return expand(args...); });
  ops.def_with_gil<Tensor, Int>("unsqueeze(x, dim)", doc_of("unsqueeze").c_str(),
                                [](const auto&... args) { return unsqueeze(args...); });
  ops.def_with_gil<Tensor, std::optional<Dims>>("squeeze(x, dim=None)", doc_of("squeeze").c_str(),
                                                [](const auto& x, const std::optional<Dims>& dims) {
                                                  return dims ? squeeze(x, *dims) : squeeze(x);
                                                });
  ops.def<Tensor, Int, Int, Int>("diagonal(x, offset=0, dim1=0, dim2=1)",
                                 doc_of("diagonal").c_str(),
                                 [](const auto&... args) { return diagonal(args...); });
  ops.def<Tensor, Dims>("reshape(x, *shape)", doc_of("reshape").c_str(),
                        [](const auto&... args) { return reshape(args...); });
  ops.def<Tensor, Int, Int>("flatten(x, start_dim=0, end_dim=-1)", doc_of("flatten").c_str(),
                            [](const auto&... args) { return flatten(args...); });
}

}  // namespace

void bind_views(const Scopes& in) {
  const Scope& ops = in.ops;
  bind_quick_views(ops);
  in.methods.property<Tensor>(
      "T", "A view with all dims in reverse order, which for a matrix is its transpose.",
      [](const auto& x) { return transpose(x); });
  in.methods.property<Tensor>("mT", "A view with the last two dims swapped.",
                              [](const auto& x) { return transpose(x, -2, -1); });
  ops.def_with_gil<Tensor, nb::handle, Int>(
      "split(x, sizes: _Dims, dim=0)", doc_of("split").c_str(),
      [](const auto& x, nb::handle sizes, Int dim) {
        return Tuple<TypeOf<decltype(x)>>{split_as_asked(x, sizes, dim)};
      });
  ops.def_with_gil<Tensor, nb::handle>(
      "view(x, *shape: _Dims | _DType)", doc_of("view").c_str(),
      [](const auto& x, nb::handle shape) { return view_as_asked(x, shape); });
  for (const bool is_real : {true, false}) {
    const char* name = is_real ? "real" : "imag";

    const auto part = [is_real](const auto& x) {
      const WithoutGil released;
      return is_real ? real(x) : imag(x);
    };
    in.functions.def_with_gil<Tensor>(concat(name, "(x)"), is_real ? kRealDoc : kImagDoc, part);
    in.methods.data_property<Tensor>(
        name, concat("A view of the elements' ", is_real ? "real" : "imaginary", " parts.").c_str(),
        part);
  }
}

}  // namespace stridemesh::python
