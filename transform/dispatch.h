#pragma once

/// @file
/// Every op runs in one way, on both types of tensor. The call is recorded for autograd and checked
/// by the op's rule. Then its layouts are aligned, its tensors are fitted to the kernel, and the
/// kernel's outputs are written back; or else the composite form runs.

#include <array>
#include <concepts>
#include <type_traits>

#include <stridemesh/transform/op_def.h>

namespace stridemesh {

/// Runs a call whose arguments are all given. It returns the parameters that the op writes, and
/// then its other outputs.
OpResults dispatch(const OpArgs& args);

namespace detail {

template <class Arg>
struct TensorIn {
  using Type = std::conditional_t<TensorLike<Arg>, Arg, DenseTensor>;
};
template <>
struct TensorIn<OpArg> {
  using Type = AnyTensor;
};
template <class Arg>
struct TensorIn<std::vector<Arg>> : TensorIn<Arg> {};
template <class Arg>
struct TensorIn<std::optional<Arg>> : TensorIn<Arg> {};

template <class... Args>
struct WidestTensor {
  using Type = DenseTensor;
};
template <class First, class... Rest>
struct WidestTensor<First, Rest...>
    : std::conditional_t<std::same_as<typename TensorIn<First>::Type, DenseTensor>,
                         WidestTensor<Rest...>, TensorIn<First>> {};

/// The first tensor type among the arguments that is not DenseTensor, or else that.
template <class... Args>
using TensorOf = typename WidestTensor<Args...>::Type;

/// dispatch(), but a result that the caller gave may be borrowed from `args`, which spares a copy.
OpResults dispatch_borrowing(const OpArgs& args);

/// dispatch() under the name `name`, after defaults are filled in and the types are checked.
OpResults dispatch_checked(const OpDef& op, std::span<const OpArg> values,
                           std::span<const AnyTensor> outputs = {});

/// Runs a built-in op with all its arguments. Errors carry `name`.
template <TensorLike T = AnyTensor, class... Args>
T run_as(std::string_view name, const OpDef& op, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  return std::move(dispatch_borrowing({op, name, values}).front()).template as<T>();
}

template <class... Args>
TensorOf<Args...> run_op(const OpDef& op, const Args&... args) {
  return run_as<TensorOf<Args...>>(op.name, op, args...);
}

}  // namespace detail

/// Runs an op.
/// @param args One for each parameter. Those that have defaults may be left out.
/// @return A vector of the parameters that the op writes, and then of its new outputs.
/// @communicates Operands move where their layouts do not fit the op's rule.
/// @throws TypeError if an argument has the wrong type.
template <class... Args>
std::vector<detail::TensorOf<Args...>> call_op_outputs(const OpDef& op, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  return detail::typed_list<detail::TensorOf<Args...>>(detail::dispatch_checked(op, values));
}

/// call_op_outputs(), but it returns only the first result.
template <class... Args>
detail::TensorOf<Args...> call_op(const OpDef& op, const Args&... args) {
  return call_op_outputs(op, args...).at(0);
}

/// Runs an op into given outputs, which may be any views in any layouts.
template <TensorLike T, class... Args>
void call_op_out(const OpDef& op, std::initializer_list<T> outputs, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  detail::dispatch_checked(op, values, std::vector<AnyTensor>(outputs.begin(), outputs.end()));
}

}  // namespace stridemesh
