#pragma once

/// @file
/// Elementwise ops take dense and sharded tensors, with broadcasting and PyTorch's type promotion.
/// An operand is a tensor or a number. Beside a DistTensor it may be a DenseTensor that every rank
/// has. Operands are read before anything is written. Each op has three forms:
///
/// - `add(a, b)` returns a new tensor.
/// - `add_(target, b)` writes to the target, and returns it.
/// - `add_out(out, a, b)` writes to a given output, and returns it.
///
/// They throw ValueError if the shapes do not broadcast or the meshes differ, and TypeError for a
/// dtype that the op does not take.
/// @communicates Nothing moves if the operands have one layout or are replicated. Otherwise they
///     move to the layout of the target, or of the largest operand. A Partial operand is reduced
///     first, unless the op can work on partial values.
///
/// @code
/// const sm::DistTensor y = sm::where(x > 20, 2 * x, 0);
/// sm::add_(y, sm::arange(6));
/// assert(sm::item(y[{3, 5}])->to<float>() == 51);
/// @endcode

#include <stridemesh/transform/dispatch.h>

namespace stridemesh {

/// An operand of an elementwise op.
template <class T>
concept TensorOrNumber = TensorLike<T> || std::convertible_to<T, Scalar> || std::same_as<T, OpArg>;

namespace detail {

template <class... Args>
concept Operands = (TensorOrNumber<Args> && ...) &&
                   ((TensorLike<Args> || std::same_as<Args, OpArg>) || ...);

template <TensorLike T, class... Args>
T run_into(std::string_view name, const OpDef& op, const T& out, const Args&... args) {
  const std::array<OpArg, sizeof...(Args)> values{OpArg::borrow(args)...};
  const AnyTensor target = AnyTensor::borrow(out);
  return std::move(dispatch_borrowing({op, name, values, {&target, 1}}).front()).template as<T>();
}

}  // namespace detail

#define STRIDEMESH_ELEMENTWISE(name, definition, count)                                          \
  namespace detail {                                                                             \
  extern const OpDef& definition; /* NOLINT(bugprone-macro-parentheses) */                       \
  }                                                                                              \
  template <class... Args>                                                                       \
  requires(detail::Operands<Args...> && sizeof...(Args) == (count)) detail::TensorOf<Args...>    \
  name(const Args&... operands) {                                                                \
    return detail::run_op(detail::definition, operands...);                                      \
  }                                                                                              \
  template <TensorLike T, TensorOrNumber... Args>                                                \
  requires(sizeof...(Args) + 1 == (count)) T name##_(const T& target, const Args&... operands) { \
    return detail::run_into(#name "_", detail::definition, target, target, operands...);         \
  }                                                                                              \
  template <TensorLike T, class... Args>                                                         \
  requires(detail::Operands<Args...> && sizeof...(Args) == (count))                              \
      T name##_out(const T& out, const Args&... operands) {                                      \
    return detail::run_into(#name "_out", detail::definition, out, operands...);                 \
  }

/// add, sub, mul and pow give the sum, difference, product and power of two operands. Integers
/// wrap.
STRIDEMESH_ELEMENTWISE(add, kAddOp, 2)
STRIDEMESH_ELEMENTWISE(sub, kSubOp, 2)
STRIDEMESH_ELEMENTWISE(mul, kMulOp, 2)
STRIDEMESH_ELEMENTWISE(pow, kPowOp, 2)
/// `div(a, b)` is true division, so integers give float32.
STRIDEMESH_ELEMENTWISE(div, kDivOp, 2)
/// `floor_divide(a, b)` and `remainder(a, b)` round toward minus infinity. An integer element
/// divided by 0 gives 0.
STRIDEMESH_ELEMENTWISE(floor_divide, kFloorDivideOp, 2)
STRIDEMESH_ELEMENTWISE(remainder, kRemainderOp, 2)
/// `minimum(a, b)` and `maximum(a, b)` keep NaN.
STRIDEMESH_ELEMENTWISE(minimum, kMinimumOp, 2)
STRIDEMESH_ELEMENTWISE(maximum, kMaximumOp, 2)

/// `neg(x)` changes the sign, and `abs(x)` gives the magnitude.
STRIDEMESH_ELEMENTWISE(neg, kNegOp, 1)
STRIDEMESH_ELEMENTWISE(abs, kAbsOp, 1)
/// The activations `relu(x)`, `gelu(x)` and `silu(x)`. This gelu is the exact one, with erf.
STRIDEMESH_ELEMENTWISE(relu, kReluOp, 1)
STRIDEMESH_ELEMENTWISE(gelu, kGeluOp, 1)
STRIDEMESH_ELEMENTWISE(silu, kSiluOp, 1)

/// exp, log, sqrt, rsqrt, tanh and sigmoid take one operand. Integers give float32.
STRIDEMESH_ELEMENTWISE(exp, kExpOp, 1)
STRIDEMESH_ELEMENTWISE(log, kLogOp, 1)
STRIDEMESH_ELEMENTWISE(sqrt, kSqrtOp, 1)
STRIDEMESH_ELEMENTWISE(rsqrt, kRsqrtOp, 1)
STRIDEMESH_ELEMENTWISE(tanh, kTanhOp, 1)
STRIDEMESH_ELEMENTWISE(sigmoid, kSigmoidOp, 1)

/// `clamp(x, low, high)` holds `x` between the bounds. For one bound, use maximum or minimum.
STRIDEMESH_ELEMENTWISE(clamp, kClampOp, 3)
/// `where(condition, a, b)` is `a` where the condition holds, and `b` elsewhere.
STRIDEMESH_ELEMENTWISE(where, kWhereOp, 3)

/// The comparisons `eq`, `ne`, `lt`, `le`, `gt` and `ge` take two operands, and give bool.
STRIDEMESH_ELEMENTWISE(eq, kEqOp, 2)
STRIDEMESH_ELEMENTWISE(ne, kNeOp, 2)
STRIDEMESH_ELEMENTWISE(lt, kLtOp, 2)
STRIDEMESH_ELEMENTWISE(le, kLeOp, 2)
STRIDEMESH_ELEMENTWISE(gt, kGtOp, 2)
STRIDEMESH_ELEMENTWISE(ge, kGeOp, 2)

/// `bitwise_and`, `bitwise_or`, `bitwise_xor` and `bitwise_not` take bool and integers.
STRIDEMESH_ELEMENTWISE(bitwise_and, kBitwiseAndOp, 2)
STRIDEMESH_ELEMENTWISE(bitwise_or, kBitwiseOrOp, 2)
STRIDEMESH_ELEMENTWISE(bitwise_xor, kBitwiseXorOp, 2)
STRIDEMESH_ELEMENTWISE(bitwise_not, kBitwiseNotOp, 1)

/// `logical_and`, `logical_or`, `logical_xor` and `logical_not` take any dtype, in which all but 0
/// is true. They give bool.
STRIDEMESH_ELEMENTWISE(logical_and, kLogicalAndOp, 2)
STRIDEMESH_ELEMENTWISE(logical_or, kLogicalOrOp, 2)
STRIDEMESH_ELEMENTWISE(logical_xor, kLogicalXorOp, 2)
STRIDEMESH_ELEMENTWISE(logical_not, kLogicalNotOp, 1)

#undef STRIDEMESH_ELEMENTWISE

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

/// The operators `+`, `-`, `*`, `/`, `&`, `|` and `^` call the ops above. Their assignments, such
/// as `+=`, write in place.
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(+, add)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(-, sub)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(*, mul)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(/, div)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(&, bitwise_and)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(|, bitwise_or)
STRIDEMESH_OPERATOR_AND_ASSIGNMENT(^, bitwise_xor)
/// `==`, `!=`, `<`, `<=`, `>` and `>=` compare each element, and give a bool tensor.
STRIDEMESH_OPERATOR(==, eq)
STRIDEMESH_OPERATOR(!=, ne)
STRIDEMESH_OPERATOR(<, lt)
STRIDEMESH_OPERATOR(<=, le)
STRIDEMESH_OPERATOR(>, gt)
STRIDEMESH_OPERATOR(>=, ge)

#undef STRIDEMESH_OPERATOR_AND_ASSIGNMENT
#undef STRIDEMESH_OPERATOR

/// `-x` is neg(), and `~x` is bitwise_not().
template <TensorLike T>
T operator-(const T& x) {
  return neg(x);
}

template <TensorLike T>
T operator~(const T& x) {
  return bitwise_not(x);
}

}  // namespace stridemesh
