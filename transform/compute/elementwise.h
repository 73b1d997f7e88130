#pragma once

// Elementwise ops, for DenseTensor and DistTensor alike, with broadcasting and PyTorch's type
// promotion. docs/compute.md has the rules, and says what communicates. Each op has three forms:
//
//   add(a, b)            a new tensor
//   add_(target, b)      in place; returns the target
//   add_out(out, a, b)   into a given output; returns it
//
// An operand is a tensor or a number. Beside a DistTensor it may be a DenseTensor that every rank
// has. Operands are read before anything is written.

#include <array>

#include <stridemesh/transform/compute/compute_ops.h>

namespace stridemesh {
namespace detail {

template <TensorLike T, class... Args>
T apply_elementwise(const ElementSpec& spec, const T* out, const Args&... args) {
  const std::array<Operand<T>, sizeof...(Args)> operands{Operand<T>(args)...};
  return ComputeOps<T>::elementwise(spec, operands, out);
}

template <ElementOp kOp, class... Args>
concept OperandsOf = Operands<Args...> && sizeof...(Args) == info_of(kOp).inputs;

}  // namespace detail

#define STRIDEMESH_ELEMENTWISE_AS(name, op, on_truth)                                         \
  template <class... Args>                                                                    \
  requires detail::OperandsOf<detail::ElementOp::op, Args...> detail::TensorOf<Args...> name( \
      const Args&... operands) {                                                              \
    return detail::apply_elementwise<detail::TensorOf<Args...>>(                              \
        {#name, detail::ElementOp::op, on_truth}, nullptr, operands...);                      \
  }                                                                                           \
  template <TensorLike T, class... Args>                                                      \
  requires detail::OperandsOf<detail::ElementOp::op, T, Args...> T name##_(                   \
      const T& target, const Args&... operands) {                                             \
    return detail::apply_elementwise({#name "_", detail::ElementOp::op, on_truth}, &target,   \
                                     target, operands...);                                    \
  }                                                                                           \
  template <TensorLike T, class... Args>                                                      \
  requires detail::OperandsOf<detail::ElementOp::op, Args...> T name##_out(                   \
      const T& out, const Args&... operands) {                                                \
    return detail::apply_elementwise({#name "_out", detail::ElementOp::op, on_truth}, &out,   \
                                     operands...);                                            \
  }
#define STRIDEMESH_ELEMENTWISE(name) STRIDEMESH_ELEMENTWISE_AS(name, name, false)

// Two operands. Integers wrap.
STRIDEMESH_ELEMENTWISE(add)
STRIDEMESH_ELEMENTWISE(sub)
STRIDEMESH_ELEMENTWISE(mul)
STRIDEMESH_ELEMENTWISE(pow)
/// Integers give float32.
STRIDEMESH_ELEMENTWISE(div)
/// These two round toward minus infinity. An integer element divided by 0 gives 0.
STRIDEMESH_ELEMENTWISE(floor_divide)
STRIDEMESH_ELEMENTWISE(remainder)
/// These two keep NaN.
STRIDEMESH_ELEMENTWISE(minimum)
STRIDEMESH_ELEMENTWISE(maximum)

// One operand.
STRIDEMESH_ELEMENTWISE(neg)
STRIDEMESH_ELEMENTWISE(abs)
STRIDEMESH_ELEMENTWISE(relu)
/// The exact one, with erf.
STRIDEMESH_ELEMENTWISE(gelu)
STRIDEMESH_ELEMENTWISE(silu)

// One operand. Integers give float32.
STRIDEMESH_ELEMENTWISE(exp)
STRIDEMESH_ELEMENTWISE(log)
STRIDEMESH_ELEMENTWISE(sqrt)
STRIDEMESH_ELEMENTWISE(rsqrt)
STRIDEMESH_ELEMENTWISE(tanh)
STRIDEMESH_ELEMENTWISE(sigmoid)

/// clamp(x, low, high). For one bound, use maximum or minimum.
STRIDEMESH_ELEMENTWISE(clamp)
/// where(condition, a, b).
STRIDEMESH_ELEMENTWISE(where)

// Comparisons give bool.
STRIDEMESH_ELEMENTWISE(eq)
STRIDEMESH_ELEMENTWISE(ne)
STRIDEMESH_ELEMENTWISE(lt)
STRIDEMESH_ELEMENTWISE(le)
STRIDEMESH_ELEMENTWISE(gt)
STRIDEMESH_ELEMENTWISE(ge)

// On bool and integers.
STRIDEMESH_ELEMENTWISE(bitwise_and)
STRIDEMESH_ELEMENTWISE(bitwise_or)
STRIDEMESH_ELEMENTWISE(bitwise_xor)
STRIDEMESH_ELEMENTWISE(bitwise_not)

// On any dtype, where all but 0 is true. They give bool.
STRIDEMESH_ELEMENTWISE_AS(logical_and, bitwise_and, true)
STRIDEMESH_ELEMENTWISE_AS(logical_or, bitwise_or, true)
STRIDEMESH_ELEMENTWISE_AS(logical_xor, bitwise_xor, true)
STRIDEMESH_ELEMENTWISE_AS(logical_not, bitwise_not, true)

#undef STRIDEMESH_ELEMENTWISE
#undef STRIDEMESH_ELEMENTWISE_AS

#define STRIDEMESH_OPERATOR(symbol, name)                \
  template <class A, class B>                            \
  requires detail::Operands<A, B> detail::TensorOf<A, B> \
  operator symbol(const A& a, const B& b) { return name(a, b); }
#define STRIDEMESH_OPERATOR_AND_ASSIGNMENT(symbol, name) \
  STRIDEMESH_OPERATOR(symbol, name)                      \
  template <TensorLike T, TensorOrNumber B>              \
  T operator symbol##=(const T& target, const B& b) {    \
    return name##_(target, b);                           \
  }

STRIDEMESH_OPERATOR_AND_ASSIGNMENT(+, add)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(-, sub)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(*, mul)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(/, div)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(&, bitwise_and)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(|, bitwise_or)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(^, bitwise_xor)
STRIDEMESH_OPERATOR(==, eq)
STRIDEMESH_OPERATOR(!=, ne)
STRIDEMESH_OPERATOR(<, lt)
STRIDEMESH_OPERATOR(<=, le)
STRIDEMESH_OPERATOR(>, gt)
STRIDEMESH_OPERATOR(>=, ge)

#undef STRIDEMESH_OPERATOR_AND_ASSIGNMENT
#undef STRIDEMESH_OPERATOR

template <TensorLike T>
T operator-(const T& x) {
  return neg(x);
}

template <TensorLike T>
T operator~(const T& x) {
  return bitwise_not(x);
}

}  // namespace stridemesh
