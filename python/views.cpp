#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/copy.h>

#include "families.h"

namespace stridemesh::python {
namespace {

template <class T>
T view_as_asked(const T& x, nb::handle shape) {
  PyObject* raw = shape.ptr();
  const bool is_shape =
      PyIndex_Check(raw) != 0 || (Py_TYPE(raw)->tp_iter != nullptr && !PyUnicode_Check(raw));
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

}  // namespace

void bind_views(const Scopes& in) {
  const Scope& ops = in.ops;
  ops.def_with_gil<Tensor, Int, Int, Int>(
      "narrow(x, dim, start, length)", "A view of `length` indices of `dim`, from `start` on.",
      [](const auto& x, Int dim, Int start, Int length) { return narrow(x, dim, start, length); });
  ops.def_with_gil<Tensor, Int, Int>(
      "select(x, dim, index)",
      "A view without `dim`. If that is sharded, the view lives on the ranks that own `index`.",
      [](const auto& x, Int dim, Int index) { return select(x, dim, index); });
  ops.def_with_gil<Tensor, Dims>("flip(x, *dims)", "A view with these dims reversed.",
                                 [](const auto& x, const Dims& dims) { return flip(x, dims); });
  ops.def_with_gil<Tensor, Dims>("permute(x, *dims)", "A view with the dims in this order.",
                                 [](const auto& x, const Dims& dims) { return permute(x, dims); });
  ops.def_with_gil<Tensor, Int, Int>(
      "transpose(x, dim0, dim1)", "A view with two dims swapped.",
      [](const auto& x, Int dim0, Int dim1) { return transpose(x, dim0, dim1); });
  in.methods.property<Tensor>("T", "A view with all dims in reverse order.",
                              [](const auto& x) { return transpose(x); });
  in.methods.property<Tensor>("mT", "A view with the last two dims swapped.",
                              [](const auto& x) { return transpose(x, -2, -1); });
  ops.def<Tensor, Int, Int, Int>("diagonal(x, offset=0, dim1=0, dim2=1)",
                                 "A view without dim1 and dim2, whose last dim is their diagonal.",
                                 [](const auto& x, Int offset, Int dim1, Int dim2) {
                                   return diagonal(x, offset, dim1, dim2);
                                 });
  ops.def<Tensor, Int, Int, Int>(
      "unfold(x, dim, size, step)",
      "A view of windows along `dim`. Across shards it communicates, and is a read-only copy.",
      [](const auto& x, Int dim, Int size, Int step) { return unfold(x, dim, size, step); });
  ops.def_with_gil<Tensor, Dims>(
      "expand(x, *shape)",
      "A view that repeats dims of size 1 and adds leading dims. -1 keeps a size.",
      [](const auto& x, const Dims& shape) { return expand(x, shape); });
  ops.def_with_gil<Tensor, std::optional<Dims>>(
      "squeeze(x, dim=None)", "A view without those of the dims, by default all, whose size is 1.",
      [](const auto& x, const std::optional<Dims>& dims) { return squeezed(x, dims); });
  ops.def_with_gil<Tensor, Int>("unsqueeze(x, dim)", "A view with a new dim of size 1.",
                                [](const auto& x, Int dim) { return unsqueeze(x, dim); });
  ops.def_with_gil<Tensor, nb::handle, Int>(
      "split(x, sizes: _Dims, dim=0)", "Views along `dim`, all of one size or of the listed sizes.",
      [](const auto& x, nb::handle sizes, Int dim) {
        return Tuple<TypeOf<decltype(x)>>{split_as_asked(x, sizes, dim)};
      });
  ops.def_with_gil<Tensor, Int>(
      "unbind(x, dim=0)", "select() at each index of `dim`.",
      [](const auto& x, Int dim) { return Tuple<TypeOf<decltype(x)>>{unbind(x, dim)}; });
  ops.def_with_gil<Tensor, nb::handle>(
      "view(x, *shape: _Dims | _DType)",
      "The same elements in another shape, or the same bytes as another dtype.\n"
      "Raises where one rank has no such view. Where only the mesh has none, it is a read-only "
      "copy.",
      [](const auto& x, nb::handle shape) { return view_as_asked(x, shape); });
  ops.def<Tensor, Dims>(
      "reshape(x, *shape)",
      "A view if there is one, else a copy. If one rank alone would have had a view, the copy is\n"
      "read-only. `shape` may hold one -1.",
      [](const auto& x, const Dims& shape) { return reshape(x, shape); });
  ops.def<Tensor, Int, Int>(
      "flatten(x, start_dim=0, end_dim=-1)", "reshape() that merges these dims and those between.",
      [](const auto& x, Int start, Int end) { return flatten(x, start, end); });
  ops.def<Tensor>("as_real(x)", "A view of complex elements as a last dim of size 2.",
                  [](const auto& x) { return as_real(x); });
  ops.def<Tensor>("as_complex(x)", "A view of a last dim of size 2 as complex elements.",
                  [](const auto& x) { return as_complex(x); });
  const auto real_part = [](const auto& x) {
    const WithoutGil released;
    return real(x);
  };
  const auto imag_part = [](const auto& x) {
    const WithoutGil released;
    return imag(x);
  };
  in.functions.def_with_gil<Tensor>("real(x)", "A view of the real parts.", real_part);
  in.functions.def_with_gil<Tensor>("imag(x)", "A view of the imaginary parts.", imag_part);
  in.methods.data_property<Tensor>("real", "A view of the real parts.", real_part);
  in.methods.data_property<Tensor>("imag", "A view of the imaginary parts.", imag_part);
  ops.def_with_gil<Tensor, Dims, Dims, std::optional<Int>>(
      "as_strided(x, shape, strides, offset=None)",
      "Any view of a storage that is not sharded. Strides and the offset count elements.",
      [](const auto& x, const Dims& shape, const Dims& strides, std::optional<Int> offset) {
        return as_strided(x, shape, strides, offset);
      });
}

}  // namespace stridemesh::python
