#pragma once

// Loops that the compiler vectorises, for whichever instruction set they are inlined into.

#include <limits>

#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/element_math.h>

// An output may be exactly an input, which a compiler's own test for overlap would refuse.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define STRIDEMESH_INDEPENDENT_STEPS _Pragma("clang loop vectorize(assume_safety)")
#else
#define STRIDEMESH_INDEPENDENT_STEPS _Pragma("GCC ivdep")
#endif

namespace stridemesh::detail::cpu {

template <class T>
[[gnu::always_inline]] inline T element(const std::byte* row, std::int64_t i) {
  return load<T>(row + i * static_cast<std::int64_t>(sizeof(T)));
}

template <class T>
[[gnu::always_inline]] inline void set_element(std::byte* row, std::int64_t i, T value) {
  store(row + i * static_cast<std::int64_t>(sizeof(T)), value);
}

template <ElementOp kOp, class T>
[[gnu::always_inline]] inline ResultType<kOp, T> evaluate_at(const Pointers& at, std::int64_t i) {
  if constexpr (kInputsOf<kOp> == 1) {
    return evaluate<kOp>(element<T>(at[1], i));
  } else if constexpr (kInputsOf<kOp> == 2) {
    return evaluate<kOp>(element<T>(at[1], i), element<T>(at[2], i));
  } else {
    using First = std::conditional_t<kOp == ElementOp::where, Bool, T>;
    return evaluate<kOp>(element<First>(at[1], i), element<T>(at[2], i), element<T>(at[3], i));
  }
}

/// Whether the op on real numbers is a few instructions, with no branch and no call.
constexpr bool is_simple(ElementOp op) {
  using enum ElementOp;
  constexpr std::array kOthers{floor_divide, remainder, pow,  exp,       log,      tanh,
                               sigmoid,      gelu,      silu, gelu_grad, silu_grad};
  for (const ElementOp other : kOthers) {
    if (op == other) return false;
  }
  return true;
}

template <ElementOp kOp, class T>
[[gnu::always_inline]] inline void element_row(const Pointers& rows, std::int64_t count) {
  const Pointers at = rows;
  if constexpr (is_simple(kOp) && !kIsComplex<T>) {
    STRIDEMESH_INDEPENDENT_STEPS
    for (std::int64_t i = 0; i < count; ++i) set_element(at[0], i, evaluate_at<kOp, T>(at, i));
  } else {
    for (std::int64_t i = 0; i < count; ++i) set_element(at[0], i, evaluate_at<kOp, T>(at, i));
  }
}

/// x to the power of kHalves / 2, with pow's results at -0 and minus infinity.
template <int kHalves, class T>
[[gnu::always_inline]] inline T fixed_power(T x) {
  if constexpr (kHalves == -1 || kHalves == -2) {
    return 1 / fixed_power<-kHalves>(x);
  } else if constexpr (kHalves < 0) {
    return fixed_power<-kHalves>(1 / x);
  } else if constexpr (kHalves == 1) {
    return std::fabs(std::sqrt(x == -std::numeric_limits<T>::infinity() ? -x : x));
  } else if constexpr (kHalves == 2) {
    return x;
  } else {
    return fixed_power<kHalves - 2>(x) * x;
  }
}

template <ReduceOp kOp>
inline constexpr ElementOp kCombiningOp = std::array{
    ElementOp::add, ElementOp::mul, ElementOp::maximum, ElementOp::minimum}[static_cast<int>(kOp)];

/// Calls `visitor(op)`, with the op as a constant.
template <std::size_t kCount, class Op, class Visitor>
auto visit_op(Op op, const Visitor& visitor) {
  return boost::mp11::mp_with_index<kCount>(static_cast<std::size_t>(op), [&](auto index) {
    return visitor(std::integral_constant<Op, static_cast<Op>(decltype(index)::value)>());
  });
}

}  // namespace stridemesh::detail::cpu
