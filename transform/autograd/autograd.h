#pragma once

/// @file
/// Reverse-mode autograd for both types of tensor. The ranks of all the meshes in a graph call
/// backward() or grad() together.

#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include <stridemesh/transform/op_def.h>

namespace stridemesh {
namespace detail {

struct BackwardCall {
  std::string_view op;
  std::vector<AnyTensor> outputs;
  std::vector<AnyTensor> douts;  ///< If there are none, each output is one number.
  /// If set, their gradients are returned, and no leaf's changes.
  std::optional<std::vector<AnyTensor>> inputs{};
  bool retain_graph = false;
  /// Sees each tensor whose elements will be used, before any is.
  std::function<void(const AnyTensor&)> before_use{};
};

/// An input that no output depends on gets nothing.
std::vector<std::optional<GradientValue>> run_backward(const BackwardCall& call);

/// The gradient of x as a tensor. Throws if there is none.
AnyTensor dense_gradient(std::string_view op, const AnyTensor& x,
                         const std::optional<GradientValue>* gradient);

void set_leaf(const AnyTensor& x, bool needed);
/// Whether x requires a gradient, and is neither a leaf nor a view of one.
bool is_intermediate(const AnyTensor& x);

/// Lets a load fill leaves. Any other target that requires a gradient is refused, as by all writes.
template <class Targets>
GradMode loading_into(const Targets& targets) {
  bool records = false;
  if constexpr (TensorLike<Targets>) {
    records = is_intermediate(AnyTensor::borrow(targets));
  } else {
    for (const auto& entry : targets) records |= is_intermediate(AnyTensor::borrow(entry.second));
  }
  return GradMode(records && is_grad_enabled());
}

/// Null unless x is a leaf.
std::optional<GradientValue>* grad_of_leaf(const AnyTensor& x);

template <class T>
struct Autograd {
  static std::optional<GradientValue>* slot(const T& x) {
    return grad_of_leaf(AnyTensor::borrow(x));
  }
  static void set_leaf(T& x, bool needed) { detail::set_leaf(AnyTensor::borrow(x), needed); }
  static bool has_grad(const T& x) { return slot(x) != nullptr && slot(x)->has_value(); }
  static T grad(const T& x) {
    return dense_gradient("grad", AnyTensor::borrow(x), slot(x)).template as<T>();
  }
  static SelectedRowsOf<T> sparse_grad(const T& x) {
    const auto* rows = has_grad(x) ? std::get_if<SelectedRowsOf<AnyTensor>>(&**slot(x)) : nullptr;
    if (rows == nullptr) fail<ValueError>("sparse_grad", "the tensor has no sparse gradient");
    return {rows->rows().template as<T>(), rows->values().template as<T>(), rows->height()};
  }
  static void zero_grad(const T& x) {
    if (slot(x) != nullptr) slot(x)->reset();
  }
};

template <class T>
std::vector<AnyTensor> erased_list(const std::vector<T>& tensors) {
  return std::vector<AnyTensor>(tensors.begin(), tensors.end());
}

}  // namespace detail

/// Adds the gradient of the outputs to the gradient of every leaf that they depend on.
/// @param douts The outputs' own gradients, in any layouts. An output that is one number needs
///     none.
/// @param retain_graph Keeps the saved tensors for another call. Otherwise they are freed.
/// @communicates Each gradient moves to its input's layout, so that of a replicated weight is
///     all-reduced.
/// @throws ValueError if an output requires no gradient, or `douts` do not fit the outputs.
/// @throws OverwrittenError if a tensor that an op has saved was written since. No gradient has
///     changed then.
///
/// @code
/// const sm::DistTensor w = sm::ones({6}, mesh, {sm::Replicate()}).requires_grad_();
/// sm::backward(sm::sum(x * w));
/// assert(sm::item(w.grad()[0])->to<float>() == 0 + 6 + 12 + 18);
/// @endcode
template <TensorLike T>
void backward(const std::vector<T>& outputs, const std::vector<T>& douts = {},
              bool retain_graph = false) {
  detail::run_backward(
      {"backward", detail::erased_list(outputs), detail::erased_list(douts), {}, retain_graph});
}

template <TensorLike T>
void backward(const T& output, const std::optional<std::type_identity_t<T>>& dout = std::nullopt,
              bool retain_graph = false) {
  backward(std::vector{output}, dout ? std::vector{*dout} : std::vector<T>(), retain_graph);
}

/// backward(), but it changes no leaf.
/// @param inputs Leaves or results of ops, and not views of them.
/// @return The gradient of each input, in that input's layout with Partial axes replicated.
/// @throws ValueError if no output depends on an input.
///
/// @code
/// const sm::DistTensor w = sm::clone(x).requires_grad_();
/// assert(sm::item(sm::grad(sm::sum(w * w), {w})[0][{0, 3}])->to<float>() == 6);
/// @endcode
template <TensorLike T>
std::vector<T> grad(const std::vector<T>& outputs, const std::vector<T>& inputs,
                    const std::vector<T>& douts = {}, bool retain_graph = false) {
  const std::vector<AnyTensor> wanted = detail::erased_list(inputs);
  std::vector<T> grads;
  for (const auto& found :
       detail::run_backward({"grad", detail::erased_list(outputs), detail::erased_list(douts),
                             wanted, retain_graph})) {
    if (!found) {
      detail::fail<ValueError>("grad", "no output depends on input ", grads.size());
    }
    grads.push_back(detail::dense_gradient("grad", wanted[grads.size()], &found).template as<T>());
  }
  return grads;
}

template <TensorLike T>
std::vector<T> grad(const T& output, const std::vector<std::type_identity_t<T>>& inputs) {
  return grad(std::vector{output}, inputs);
}

}  // namespace stridemesh
