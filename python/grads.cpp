// The gradients of views, copies and writes.

#include <stridemesh/dist/ops/grads.h>

#include "families.h"

namespace stridemesh::python {

void bind_grads(const Scopes& in) {
  using MaybeInt = std::optional<Int>;
  using Tensors = std::vector<Tensor>;
  const Scope& grads = in.functions;
  const char* doc =
      "The gradient of the view, when its result has the gradient `dout`. x gives only its shape\n"
      "and layout.";

  grads.def<Tensor, Tensor, Key>("slice_grad(x, dout, index)", doc,
                                 [](const auto& x, const auto& dout, const Key& key) {
                                   return slice_grad(x, dout, key.basic("slice_grad"));
                                 });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "narrow_grad(x, dout, dim, start, length)", doc,
      [](const auto&... args) { return narrow_grad(args...); });
  grads.def<Tensor, Tensor, Int, Int>("select_grad(x, dout, dim, index)", doc,
                                      [](const auto&... args) { return select_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("flip_grad(x, dout, dims)", doc,
                                  [](const auto&... args) { return flip_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("permute_grad(x, dout, dims)", doc,
                                  [](const auto&... args) { return permute_grad(args...); });
  grads.def<Tensor, Tensor, MaybeInt, MaybeInt>(
      "transpose_grad(x, dout, dim0=None, dim1=None)",
      "The gradient of transpose(), or without dims that of x.T.",
      [](const auto& x, const auto& dout, MaybeInt dim0, MaybeInt dim1) {
        if (dim0 && dim1) return transpose_grad(x, dout, *dim0, *dim1);
        if (dim0 || dim1) fail<TypeError>("transpose_grad", "give two dims or none");
        return transpose_grad(x, dout);
      });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "diagonal_grad(x, dout, offset=0, dim1=0, dim2=1)", doc,
      [](const auto&... args) { return diagonal_grad(args...); });
  grads.def<Tensor, Tensor, Int, Int, Int>(
      "unfold_grad(x, dout, dim, size, step)", doc,
      [](const auto&... args) { return unfold_grad(args...); });
  grads.def<Tensor, Tensor, Dims>("expand_grad(x, dout, shape)", doc,
                                  [](const auto&... args) { return expand_grad(args...); });
  grads.def<Tensor, Tensor, std::optional<Dims>>(
      "squeeze_grad(x, dout, dim=None)", doc,
      [](const auto& x, const auto& dout, const std::optional<Dims>& dims) {
        return dims ? squeeze_grad(x, dout, *dims) : squeeze_grad(x, dout);
      });
  grads.def<Tensor, Tensor, Int>("unsqueeze_grad(x, dout, dim)", doc,
                                 [](const auto&... args) { return unsqueeze_grad(args...); });
  const auto reshaped = [](const auto&... args) { return reshape_grad(args...); };
  grads.def<Tensor, Tensor, Dims>("view_grad(x, dout, shape)", doc, reshaped);
  grads.def<Tensor, Tensor, Dims>("reshape_grad(x, dout, shape)", doc, reshaped);
  grads.def<Tensor, Tensor, Int, Int>("flatten_grad(x, dout, start_dim=0, end_dim=-1)", doc,
                                      [](const auto&... args) { return flatten_grad(args...); });
  grads.def<Tensor, Tensor>("as_real_grad(x, dout)", doc,
                            [](const auto&... args) { return as_real_grad(args...); });
  grads.def<Tensor, Tensor>("as_complex_grad(x, dout)", doc,
                            [](const auto&... args) { return as_complex_grad(args...); });
  grads.def<Tensor, Tensor>("real_grad(x, dout)", doc,
                            [](const auto&... args) { return real_grad(args...); });
  grads.def<Tensor, Tensor>("imag_grad(x, dout)", doc,
                            [](const auto&... args) { return imag_grad(args...); });
  grads.def<Tensor, Tensor, Dims, Dims, MaybeInt>(
      "as_strided_grad(x, dout, shape, strides, offset=None)", doc,
      [](const auto&... args) { return as_strided_grad(args...); });

  grads.def<Tensor, Tensors, nb::handle, Int>(
      "split_grad(x, douts, sizes: _Dims | None=None, dim=0)",
      "The gradient of split(). The pieces' sizes are read from `douts`.",
      [](const auto& x, const auto& douts, nb::handle, Int dim) {
        return split_grad(x, douts, dim);
      });
  grads.def<Tensor, Tensors, Int>("unbind_grad(x, douts, dim=0)", "The gradient of unbind().",
                                  [](const auto&... args) { return unbind_grad(args...); });
  grads.def<Tensor, Tensor>(
      "copy_grad(source, dout)",
      "The gradient of the source of copy_, and so of clone, contiguous, to and reshard.",
      [](const auto&... args) { return copy_grad(args...); });
  grads.def<Tensor, Tensor, Key, Tensor>(
      "setitem_grad(x, dout, index, value)",
      "The gradients of x and `value` through x[index] = value, for an index without arrays.",
      [](const auto& x, const auto& dout, const Key& key, const auto& value) {
        return setitem_grad(x, dout, key.basic("setitem_grad"), value);
      });
}

}  // namespace stridemesh::python
