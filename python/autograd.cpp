#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/autograd/gradient_sum.h>

#include "docstrings.h"
#include "families.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

/// A tensor, an iterable of them, or None.
std::vector<AnyTensor> one_or_many(std::string_view op, std::string_view name, nb::handle object) {
  std::vector<AnyTensor> tensors;
  if (object.is_none()) return tensors;
  const bool is_many =
      !is_operand(object) || PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  for (const nb::handle item : is_many ? items_of({op, name}, object) : nb::make_tuple(object)) {
    const auto x = convert<Tensor>(op, name, item);
    tensors.push_back(x.dist != nullptr ? AnyTensor(*x.dist) : AnyTensor(*x.dense));
  }
  return tensors;
}

nb::object gradient_to_python(const std::optional<GradientValue>& gradient) {
  if (!gradient) return nb::none();
  if (const auto* x = std::get_if<AnyTensor>(&*gradient)) return to_python(*x);
  const auto& sparse = std::get<SelectedRowsOf<AnyTensor>>(*gradient);
  return nb::type<SparseRows>()(to_python(sparse.rows()), to_python(sparse.values()),
                                sparse.height());
}

std::vector<std::optional<GradientValue>> differentiate(detail::BackwardCall call) {
  // PyTorch may have moved or written a saved tensor's memory.
  call.before_use = [op = call.op](const AnyTensor& x) {
    const WithGil locked;
    x.is_distributed() ? declare_use(op, x.as<DistTensor>()) : declare_use(op, x.as<DenseTensor>());
  };
  const WithoutGil released;
  return detail::run_backward(call);
}

void run_backward(nb::handle outputs, nb::handle douts, bool retain_graph) {
  constexpr std::string_view kOp = "backward";
  differentiate({kOp,
                 one_or_many(kOp, "tensors", outputs),
                 one_or_many(kOp, "a gradient", douts),
                 {},
                 retain_graph});
}

nb::object gradients(nb::handle outputs, nb::handle inputs, nb::handle douts, bool retain_graph,
                     bool allow_unused) {
  constexpr std::string_view kOp = "grad";
  nb::list grads;
  for (const auto& found : differentiate({kOp, one_or_many(kOp, "outputs", outputs),
                                          one_or_many(kOp, "grad_outputs", douts),
                                          one_or_many(kOp, "inputs", inputs), retain_graph})) {
    if (!found && !allow_unused) {
      fail<ValueError>(kOp, "no output depends on input ", grads.size(),
                       "; pass allow_unused=True to get None");
    }
    grads.append(gradient_to_python(found));
  }
  return nb::tuple(grads);
}

/// The object's own handle.
AnyTensor handle_of(nb::handle self) {
  const auto* dist = instance_of<DistTensor>(self);
  return dist != nullptr ? AnyTensor::borrow(*dist)
                         : AnyTensor::borrow(*instance_of<DenseTensor>(self));
}

void set_gradient(nb::handle self, nb::handle value) {
  const AnyTensor x = handle_of(self);
  std::optional<GradientValue>* slot = detail::grad_of_leaf(x);
  if (value.is_none()) return slot != nullptr ? slot->reset() : void();
  if (slot == nullptr)
    fail<ValueError>("grad", "only a leaf that requires a gradient can have one");
  const AnyTensor given = one_or_many(
      "grad", "the gradient",
      nb::make_tuple(nb::hasattr(value, "detach") ? value.attr("detach")() : nb::borrow(value)))[0];
  if (given.shape() != x.shape()) {
    fail<ValueError>("grad", "the tensor has shape ", x.shape(), ", not ", given.shape());
  }
  // As in PyTorch, a tensor that fits becomes the gradient itself.
  const WithoutGil released;
  const GradMode off(false);
  *slot = detail::own_gradient("grad", x, {given, true}, x.device(), detail::GradLayout::reduced);
}

}  // namespace

void bind_autograd(const Scopes& in) {
  const Scope& own = in.methods;
  own.property<Tensor>(
      "requires_grad",
      "Whether a gradient flows through the tensor. Setting it is like `requires_grad_()`.",
      [](const auto& x) { return x.requires_grad(); });
  own.def_metadata<nb::handle, bool>("requires_grad_(self, requires_grad=True) -> Self",
                                     R"(
Makes the tensor a leaf, whose gradient `backward()` adds to its `grad`. A leaf can be written
only under `no_grad()`.
requires_grad: With False, the tensor stops being a leaf.
Returns: The tensor itself.
TypeError: The tensor holds neither floats nor complex numbers.
>>> x = sm.ones(2).requires_grad_()
>>> (3 * x).sum().backward()
>>> x.grad.tolist()
[3.0, 3.0])",
                                     [](nb::handle self, bool needed) {
                                       detail::set_leaf(handle_of(self), needed);
                                       return nb::borrow(self);
                                     });
  own.def_metadata<Tensor>("detach", R"(
Returns a view through which no gradient flows. A write to it changes the tensor, and is not
recorded.
>>> sm.ones(2, requires_grad=True).detach().requires_grad
False)",
                           [](const auto& x) { return x.detach(); });
  own.def_metadata<Tensor>("zero_grad", R"(
Sets `grad` to None, so that the next `backward()` starts a new sum.
>>> x = sm.ones(2, requires_grad=True)
>>> x.sum().backward()
>>> x.zero_grad()
>>> x.grad is None
True)",
                           [](const auto& x) { x.zero_grad(); });
  own.def_with_gil<nb::handle, nb::handle, bool>(
      "backward(self, gradient=None, retain_graph=False)", R"(
Adds the gradient of this tensor to the `grad` of every leaf that it depends on, as
`stridemesh.backward()` does.
gradient: The gradient of this tensor, in any layout. It may be left out if the tensor is
  one number.
retain_graph: Whether to keep the saved tensors for another backward pass.
Communicates: All ranks of the graph's meshes call it, and gradients move to the layouts of
  their leaves.
OverwrittenError: A tensor that an op has saved has been written since.
>>> x = sm.full(2, 3.0, requires_grad=True)
>>> (x * x).sum().backward()
>>> x.grad.tolist()
[6.0, 6.0])",
      [](nb::handle self, nb::handle dout, bool retain_graph) {
        run_backward(self, dout.is_none() ? nb::none() : nb::object(nb::make_tuple(dout)),
                     retain_graph);
      });
  for (const nb::handle type : {nb::type<DenseTensor>(), nb::type<DistTensor>()}) {
    const auto get = [](nb::handle self) {
      const std::optional<GradientValue>* slot = detail::grad_of_leaf(handle_of(self));
      return slot != nullptr ? gradient_to_python(*slot) : nb::none();
    };
    type.attr("requires_grad") =
        type.attr("requires_grad")
            .attr("setter")(nb::cpp_function(
                [](nb::handle self, bool needed) { detail::set_leaf(handle_of(self), needed); },
                nb::is_method(), nb::sig("def requires_grad(self, value: bool) -> None")));
    const auto set = [](nb::handle self, nb::handle value) {
      OpScope::run(true, [&] { return set_gradient(self, value), nb::none(); });
    };
    type.attr("grad") = nb::builtins()["property"](
        nb::cpp_function(get, nb::is_method(), nb::sig("def grad(self) -> Any"),
                         "A leaf's gradient: a tensor in its layout, a SelectedRows, or None."),
        nb::cpp_function(set, nb::is_method(), nb::arg("value").none(),
                         nb::sig("def grad(self, value: Any) -> None")));
  }

  in.functions.def_with_gil<nb::handle, nb::handle, bool>(
      "backward(tensors, grad_tensors=None, retain_graph=False)",
      R"(
Adds the gradients of some tensors to the `grad` of every leaf that they depend on. A gradient
has its leaf's shape, dtype and layout, with Partial axes replicated.
tensors: A tensor, or a list of tensors.
grad_tensors: The gradient of each, in any layout. It may be left out for a tensor that is
  one number.
retain_graph: Whether to keep the saved tensors for another backward pass.
Communicates: All ranks of the graph's meshes call it, and must have run the same ops. The
  gradient of a replicated leaf is all-reduced, and that of a sharded one reduce-scattered,
  where needed.
OverwrittenError: A tensor that an op has saved has been written since. No gradient has
  changed then.
ValueError: A tensor requires no gradient, or its graph has been freed.
>>> weight = sm.ones(1, mesh, 'R', requires_grad=True)
>>> sm.backward((weight * sm.arange(4, mesh, 'S0')).sum())
>>> weight.grad.local().tolist()
[6.0])",
      run_backward);
  in.functions.def_with_gil<nb::handle, nb::handle, nb::handle, bool, bool>(
      "grad(outputs, inputs, grad_outputs=None, retain_graph=False, allow_unused=False)"
      " -> tuple[Any, ...]",
      R"(
Returns the gradients of some tensors with respect to others, and changes no leaf.
outputs: A tensor, or a list of tensors.
inputs: A tensor or a list of them. Each is a leaf or the result of an op, and not a view of
  one.
grad_outputs: The gradient of each output. It may be left out for an output that is one
  number.
retain_graph: Whether to keep the saved tensors for another backward pass.
allow_unused: Whether an input that no output depends on gets None, and is no error.
Returns: A tuple with a gradient for each input, in that input's layout.
Communicates: As `backward()`. All ranks of the graph's meshes call it.
OverwrittenError: A tensor that an op has saved has been written since.
ValueError: No output depends on an input.
>>> x = sm.full(2, 3.0, requires_grad=True)
>>> sm.grad((x * x).sum(), [x])[0].tolist()
[6.0, 6.0])",
      gradients);
  in.module.def("is_grad_enabled", is_grad_enabled,
                docstring(R"(
Returns whether autograd records the ops of the calling thread.
>>> with sm.no_grad():
...     print(sm.is_grad_enabled())
False)")
                    .c_str());
  in.module.def_submodule("_bridge").def("set_grad_enabled", detail::set_grad_enabled);
}

}  // namespace stridemesh::python
