// The gradients of views, copies and writes.

#include <stridemesh/dist/ops/grads.h>

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {

void bind_grads(const Scopes& in) {
  using MaybeInt = std::optional<Int>;
  using Tensors = std::vector<Tensor>;
  const Scope& grads = in.functions;
  const auto doc_of = [](std::string_view view) { return gradient_doc(detail::builtin_op(view)); };

  grads.def<Tensor, Tensor, Key>("slice_grad(x, dout, index)", R"(
Returns the gradient of the view `x[index]`, without a graph.
x: The tensor, of which only the shape, dtype and layout count.
dout: The gradient of the view, in any layout.
index: An index without arrays, as `np.s_` makes one.
Returns: A new tensor like `x`, which is 0 outside the view.
Communicates: The parts of `dout` that do not lie where the view does.
ValueError: `dout` does not have the shape of the view.
>>> sm.slice_grad(sm.zeros(4), [5.0, 6.0], np.s_[::-2]).tolist()
[0.0, 6.0, 0.0, 5.0])",
                                 [](const auto& x, const auto& dout, const Key& key) {
                                   return slice_grad(x, dout, key.basic("slice_grad"));
                                 });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "narrow_grad(x, dout, dim, start, length)", doc_of("narrow").c_str(),
      [](const auto&... args) { return narrow_grad(args...); });
  grads.def<Tensor, Tensor, Int, Int>("select_grad(x, dout, dim, index)", doc_of("select").c_str(),
                                      [](const auto&... args) { return select_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("flip_grad(x, dout, dims)", doc_of("flip").c_str(),
                                  [](const auto&... args) { return flip_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("permute_grad(x, dout, dims)", doc_of("permute").c_str(),
                                  [](const auto&... args) { return permute_grad(args...); });
  grads.def<Tensor, Tensor, MaybeInt, MaybeInt>(
      "transpose_grad(x, dout, dim0=None, dim1=None)",
      concat(doc_of("transpose"), "\n\nWithout the dims, it is the gradient of `x.T`.").c_str(),
      [](const auto& x, const auto& dout, MaybeInt dim0, MaybeInt dim1) {
        if (dim0 && dim1) return transpose_grad(x, dout, *dim0, *dim1);
        if (dim0 || dim1) fail<TypeError>("transpose_grad", "give two dims or none");
        return transpose_grad(x, dout);
      });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "diagonal_grad(x, dout, offset=0, dim1=0, dim2=1)", doc_of("diagonal").c_str(),
      [](const auto&... args) { return diagonal_grad(args...); });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "unfold_grad(x, dout, dim, size, step)", doc_of("unfold").c_str(),
      [](const auto&... args) { return unfold_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("expand_grad(x, dout, shape)", doc_of("expand").c_str(),
                                  [](const auto&... args) { return expand_grad(args...); });
  grads.def<Tensor, Tensor, std::optional<Dims>>(
      "squeeze_grad(x, dout, dim=None)", doc_of("squeeze").c_str(),
      [](const auto& x, const auto& dout, const std::optional<Dims>& dims) {
        return dims ? squeeze_grad(x, dout, *dims) : squeeze_grad(x, dout);
      });
  grads.def<Tensor, Tensor, Int>("unsqueeze_grad(x, dout, dim)", doc_of("unsqueeze").c_str(),
                                 [](const auto&... args) { return unsqueeze_grad(args...); });
  const auto reshaped = [](const auto&... args) { return reshape_grad(args...); };
  grads.def<Tensor, Tensor, Dims>("view_grad(x, dout, shape)", doc_of("view").c_str(), reshaped);
  grads.def<Tensor, Tensor, Dims>("reshape_grad(x, dout, shape)", doc_of("reshape").c_str(),
                                  reshaped);
  grads.def<Tensor, Tensor, Int, Int>("flatten_grad(x, dout, start_dim=0, end_dim=-1)",
                                      doc_of("flatten").c_str(),
                                      [](const auto&... args) { return flatten_grad(args...); });
  grads.def<Tensor, Tensor>("as_real_grad(x, dout)", doc_of("as_real").c_str(),
                            [](const auto&... args) { return as_real_grad(args...); });
  grads.def<Tensor, Tensor>("as_complex_grad(x, dout)", doc_of("as_complex").c_str(),
                            [](const auto&... args) { return as_complex_grad(args...); });
  grads.def<Tensor, Tensor>("real_grad(x, dout)", R"(
Returns the gradient of `real()`, without a graph.
x: The tensor, of which only the shape, dtype and layout count.
dout: The gradient of its real parts, in any layout.
Returns: A new tensor like `x`, whose real parts are `dout`.
Communicates: The parts of `dout` that do not lie where `x` does.
>>> sm.real_grad([1 + 2j], [5.0]).tolist()
[(5+0j)])",
                            [](const auto&... args) { return real_grad(args...); });
  grads.def<Tensor, Tensor>("imag_grad(x, dout)", R"(
Returns the gradient of `imag()`, without a graph.
x: The tensor, of which only the shape, dtype and layout count.
dout: The gradient of its imaginary parts, in any layout.
Returns: A new tensor like `x`, whose imaginary parts are `dout`.
Communicates: The parts of `dout` that do not lie where `x` does.
>>> sm.imag_grad([1 + 2j], [5.0]).tolist()
[5j])",
                            [](const auto&... args) { return imag_grad(args...); });
  grads.def<Tensor, Tensor, Dims, Dims, MaybeInt>(
      "as_strided_grad(x, dout, shape, strides, offset=None)", doc_of("as_strided").c_str(),
      [](const auto&... args) { return as_strided_grad(args...); });

  grads.def<Tensor, Tensors, nb::handle, Int>(
      "split_grad(x, douts, sizes: _Dims | None=None, dim=0)",
      R"(
Returns the gradient of `split()`, without a graph.
x: The tensor, of which only the shape, dtype and layout count.
douts: The gradient of each piece, in any layout.
sizes: It is ignored, since the sizes are read from `douts`.
dim: The dim that was divided.
Returns: A new tensor like `x`.
Communicates: The parts of `douts` that do not lie where the pieces do.
>>> sm.split_grad(sm.zeros(3), [[1.0, 2.0], [3.0]]).tolist()
[1.0, 2.0, 3.0])",
      [](const auto& x, const auto& douts, nb::handle, Int dim) {
        return split_grad(x, douts, dim);
      });
  grads.def<Tensor, Tensors, Int>("unbind_grad(x, douts, dim=0)", R"(
Returns the gradient of `unbind()`, without a graph.
x: The tensor, of which only the shape, dtype and layout count.
douts: The gradient of each slice, in any layout.
dim: The dim that was removed.
Returns: A new tensor like `x`.
Communicates: The parts of `douts` that do not lie where the slices do.
>>> sm.unbind_grad(sm.zeros((2, 1)), [[1.0], [2.0]]).tolist()
[[1.0], [2.0]])",
                                  [](const auto&... args) { return unbind_grad(args...); });
  grads.def<Tensor, Tensor>("copy_grad(source, dout)",
                            R"(
Returns the gradient of the source of `copy_()`, and so of `clone()`, `contiguous()`, `to()` and
`reshard()`, without a graph.
source: The source, of which only the shape, dtype and layout count.
dout: The gradient of the copy, in any layout.
Returns: A new tensor like `source`. It is summed over the dims along which the source was
  broadcast.
Communicates: The parts of `dout` that do not lie where the source does, and sums across
  ranks.
>>> sm.copy_grad(sm.zeros(2), sm.ones((3, 2))).tolist()
[3.0, 3.0])",
                            [](const auto&... args) { return copy_grad(args...); });
  grads.def<Tensor, Tensor, Key, Tensor>(
      "setitem_grad(x, dout, index, value)",
      R"(
Returns the gradients of `x[index] = value`, without a graph.
x: The tensor that was written, of which only the shape, dtype and layout count.
dout: The gradient of `x` after the write.
index: An index without arrays, as `np.s_` makes one.
value: The tensor that was assigned, of which likewise only the metadata counts.
Returns: A pair of new tensors: the gradient of `x` before the write, and that of `value`.
Communicates: The parts of `dout` that do not lie where `x` and `value` do, and sums across
  ranks.
>>> pair = sm.setitem_grad(sm.zeros(3), [1.0, 2.0, 3.0], np.s_[1:], sm.zeros(2))
>>> [gradient.tolist() for gradient in pair]
[[1.0, 0.0, 0.0], [2.0, 3.0]])",
      [](const auto& x, const auto& dout, const Key& key, const auto& value) {
        return setitem_grad(x, dout, key.basic("setitem_grad"), value);
      });
}

}  // namespace stridemesh::python
