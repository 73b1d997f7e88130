// Reductions, products and layers, and the gradients of arithmetic.

#include <tuple>

#include <stridemesh/dist/ops/compute.h>

#include "families.h"

namespace stridemesh::python {

Reduction read(As<Reduction>, const Site& site, nb::handle object) {
  return static_cast<Reduction>(read_choice(site, object, {"mean", "sum", "none"}));
}
std::string accepted(As<Reduction>) { return "Literal['mean', 'sum', 'none']"; }

namespace {

using MaybeDims = std::optional<Dims>;
using MaybeTensor = std::optional<Tensor>;

/// A template's two instances. Those with one signature share the code that binds them.
template <class ForDense, class ForDist>
struct Instances {
  const char* name;
  ForDense dense;
  ForDist dist;
  const char* doc;

  auto operator()(const DenseTensor& x, const auto&... rest) const { return dense(x, rest...); }
  auto operator()(const DistTensor& x, const auto&... rest) const { return dist(x, rest...); }
};
template <class ForDense, class ForDist>
Instances(const char*, ForDense, ForDist, const char*) -> Instances<ForDense, ForDist>;

#define STRIDEMESH_INSTANCES(name, doc) \
  Instances { #name, &stridemesh::name < DenseTensor>, &stridemesh::name < DistTensor>, doc }

DimList listed(const MaybeDims& dims) { return dims.value_or(Dims()); }

void bind_reductions(const Scope& ops) {
  for (const auto& op :
       {STRIDEMESH_INSTANCES(sum,
                             "Bool and integers give int64. Over a sharded dim it is Partial."),
        STRIDEMESH_INSTANCES(prod, "The product. Bool and integers give int64."),
        STRIDEMESH_INSTANCES(mean, "The mean of floats or complex numbers."),
        STRIDEMESH_INSTANCES(amax, "The largest element. It keeps NaN."),
        STRIDEMESH_INSTANCES(amin, "The smallest element. It keeps NaN."),
        STRIDEMESH_INSTANCES(any, "Whether any element is not 0."),
        STRIDEMESH_INSTANCES(all, "Whether no element is 0.")}) {
    ops.def<Tensor, MaybeDims, bool>(concat(op.name, "(x, dim=None, keepdim=False)"), op.doc,
                                     [op](const auto& x, const MaybeDims& dims, bool keepdim) {
                                       return op(x, listed(dims), keepdim);
                                     });
  }
  for (const auto& op :
       {STRIDEMESH_INSTANCES(argmax, "The index of the first largest element."),
        STRIDEMESH_INSTANCES(argmin, "The index of the first smallest element.")}) {
    ops.def<Tensor, std::optional<Int>, bool>(concat(op.name, "(x, dim=None, keepdim=False)"),
                                              op.doc, op);
  }
  ops.def<Tensor, MaybeDims, nb::handle, bool, double>(
      "var(x, dim=None, unbiased: None=None, keepdim=False, correction=1)",
      "The squared distances from the mean, summed and divided by their number less `correction`.\n"
      "Pass `keepdim` and `correction` by name: PyTorch's `unbiased` is refused.",
      [](const auto& x, const MaybeDims& dims, nb::handle unbiased, bool keepdim,
         double correction) {
        if (!unbiased.is_none()) {
          fail<TypeError>("var", "the argument after dim is PyTorch's `unbiased`, which is not ",
                          "taken; pass keepdim= and correction= by name");
        }
        return var(x, listed(dims), keepdim, correction);
      });
  ops.def<Tensor, double, MaybeDims, bool>(
      "norm(x, p=2, dim=None, keepdim=False)", "The vector p-norm. `p` may be infinite.",
      [](const auto& x, double p, const MaybeDims& dims, bool keepdim) {
        return norm(x, p, listed(dims), keepdim);
      });
}

void bind_layers(const Scopes& in) {
  in.ops.def<Tensor, Tensor>(
      "matmul(x, other)",
      "The matrix product of the last two dims. With the inner dim sharded the result is Partial.",
      [](const auto& a, const auto& b) { return matmul(a, b); });
  for (const bool reflected : {false, true}) {
    in.methods.def_operator<Tensor, Tensor>(
        reflected ? "__rmatmul__(self, other)" : "__matmul__(self, other)",
        [reflected](const auto& a, const auto& b) {
          return reflected ? matmul(b, a) : matmul(a, b);
        });
  }
  for (const auto& op : {STRIDEMESH_INSTANCES(softmax, "exp(x) over its sum along `dim`."),
                         STRIDEMESH_INSTANCES(log_softmax, "log(softmax(x)), without overflow.")}) {
    in.ops.def<Tensor, Int>(concat(op.name, "(x, dim)"), op.doc, op);
  }
  in.functions.def<Tensor, Dims, MaybeTensor, MaybeTensor, double>(
      "layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5)",
      "Normalizes over the last dims, which have `normalized_shape`, then scales and shifts.",
      [](const auto&... args) { return layer_norm(args...); });
  in.functions.def<Tensor, Tensor, Reduction, Int>(
      "cross_entropy(logits, target, reduction='mean', ignore_index=-100)",
      "The loss of logits (rows, classes, ...) for the integer classes `target` (rows, ...).",
      [](const auto&... args) { return cross_entropy(args...); });
}

void bind_arithmetic_grads(const Scope& grads) {
  const char* doc = "The gradient of x, when the op's result has the gradient `dout`.";
  const char* of_two = "The gradients of both operands, when the result has the gradient `dout`.";
  for (const auto& op :
       {STRIDEMESH_INSTANCES(neg_grad, doc), STRIDEMESH_INSTANCES(exp_grad, doc),
        STRIDEMESH_INSTANCES(log_grad, doc), STRIDEMESH_INSTANCES(sqrt_grad, doc),
        STRIDEMESH_INSTANCES(tanh_grad, doc), STRIDEMESH_INSTANCES(sigmoid_grad, doc),
        STRIDEMESH_INSTANCES(relu_grad, doc), STRIDEMESH_INSTANCES(gelu_grad, doc),
        STRIDEMESH_INSTANCES(silu_grad, doc)}) {
    grads.def<Tensor, Tensor>(concat(op.name, "(x, dout)"), op.doc, op);
  }
  for (const auto& op :
       {STRIDEMESH_INSTANCES(add_grad, of_two), STRIDEMESH_INSTANCES(sub_grad, of_two),
        STRIDEMESH_INSTANCES(mul_grad, of_two), STRIDEMESH_INSTANCES(div_grad, of_two),
        STRIDEMESH_INSTANCES(matmul_grad, of_two)}) {
    grads.def<Tensor, Tensor, Tensor>(concat(op.name, "(x, dout, other)"), op.doc, op);
  }
  for (const auto& op :
       {STRIDEMESH_INSTANCES(sum_grad, doc), STRIDEMESH_INSTANCES(mean_grad, doc)}) {
    grads.def<Tensor, Tensor, MaybeDims, bool>(
        concat(op.name, "(x, dout, dim=None, keepdim=False)"), op.doc,
        [op](const auto& x, const auto& dout, const MaybeDims& dims, bool keepdim) {
          return op(x, dout, listed(dims), keepdim);
        });
  }
  for (const auto& op :
       {STRIDEMESH_INSTANCES(softmax_grad, doc), STRIDEMESH_INSTANCES(log_softmax_grad, doc)}) {
    grads.def<Tensor, Tensor, Int>(concat(op.name, "(x, dout, dim)"), op.doc, op);
  }
  grads.def<Tensor, Tensor, Dims, MaybeTensor, MaybeTensor, double>(
      "layer_norm_grad(x, dout, normalized_shape, weight=None, bias=None, eps=1e-5)",
      "The gradients of x, the weight and the bias; None for one that was left out.",
      [](const auto&... args) {
        const auto found = layer_norm_grad(args...);
        return std::tuple(found.x, found.weight, found.bias);
      });
  grads.def<Tensor, Tensor, Tensor, Reduction, Int>(
      "cross_entropy_grad(logits, dout, target, reduction='mean', ignore_index=-100)",
      "The gradient of the logits.",
      [](const auto&... args) { return cross_entropy_grad(args...); });
}

#undef STRIDEMESH_INSTANCES

}  // namespace

void bind_compute(const Scopes& in) {
  bind_reductions(in.ops);
  bind_layers(in);
  bind_arithmetic_grads(in.functions);
}

}  // namespace stridemesh::python
