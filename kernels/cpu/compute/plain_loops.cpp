#include <algorithm>
#include <array>
#include <utility>

#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/kernels/cpu/compute/row_templates.h>

namespace stridemesh::detail::cpu {
namespace {

/// The type whose loop gives the same bits, so that one loop serves several dtypes.
template <ElementOp kOp, class T>
constexpr auto shared_type() {
  using enum ElementOp;
  constexpr bool kIgnoresSign = kOp <= mul || kOp == neg || kOp == eq || kOp == ne ||
                                (kOp >= bitwise_and && kOp <= bitwise_not);
  if constexpr (kOp == where && sizeof(T) <= 8) {
    using Words = boost::mp11::mp_list<std::uint8_t, std::int16_t, std::int32_t, std::int64_t>;
    return boost::mp11::mp_at_c<Words, __builtin_ctz(sizeof(T))>();
  } else if constexpr (kIgnoresSign && std::is_same_v<T, std::int8_t>) {
    return std::uint8_t();
  } else {
    return T();
  }
}

template <ElementOp kOp, class T>
constexpr RowFunction row_or_null() {
  if constexpr (kServes<kOp, T> && (!kIsSmallFloat<T> || kOp == ElementOp::where)) {
    return element_row<kOp, decltype(shared_type<kOp, T>())>;
  } else {
    return nullptr;
  }
}

template <ElementOp kOp, class... Types>
constexpr auto rows_of_op(boost::mp11::mp_list<Types...> /*types*/) {
  return std::array{row_or_null<kOp, Types>()...};
}

template <std::size_t... kOps>
constexpr auto rows_of_ops(std::index_sequence<kOps...> /*ops*/) {
  return std::array{rows_of_op<static_cast<ElementOp>(kOps)>(Elements())...};
}

template <ReduceOp kOp, class T>
T fold_row(const std::byte* in, std::int64_t length) {
  T result = element<T>(in, 0);
  std::int64_t i = 1;
  // The order is free for integers, so the compiler makes lanes of its own for them.
  constexpr std::int64_t kLanes = 8;
  if (!std::is_integral_v<T> && length >= kLanes) {
    auto lanes = load<std::array<T, kLanes>>(in);
    for (i = kLanes; i + kLanes <= length; i += kLanes) {
      for (int k = 0; k < kLanes; ++k) lanes[k] = combine<kOp>(lanes[k], element<T>(in, i + k));
    }
    result = lanes[0];
    for (int k = 1; k < kLanes; ++k) result = combine<kOp>(result, lanes[k]);
  }
  for (; i < length; ++i) result = combine<kOp>(result, element<T>(in, i));
  return result;
}

template <ReduceOp kOp, class T>
void fold_rows(std::byte* out, const Rows& rows) {
  for (std::int64_t r = 0; r < rows.count; ++r) {
    set_element(out, r, fold_row<kOp, T>(rows.data + r * rows.stride, rows.length));
  }
}

template <ReduceOp kOp, class T>
void fold_columns(std::byte* out, const Rows& rows) {
  const RowFunction join = plain_row(kCombiningOp<kOp>, kElementDType<T>);
  std::memcpy(out, rows.data, rows.length * sizeof(T));
  for (std::int64_t r = 1; r < rows.count; ++r) {
    join({out, out, const_cast<std::byte*>(rows.data + r * rows.stride)}, rows.length);
  }
}

template <ReduceOp kOp, class T>
void keep_best(std::byte* best, std::int64_t* places, const std::byte* later,
               const std::int64_t* later_places, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    const std::array values{element<T>(best, i), element<T>(later, i)};
    const std::array choices{places[i], later_places[i]};
    const bool wins = beats<kOp>(values[1], values[0]);  // An index, as no branch predicts it.
    set_element(best, i, values[wins]);
    places[i] = choices[wins];
  }
}

template <class T, class Best>
std::int64_t locate(const std::byte* in, std::int64_t stride, std::int64_t count,
                    const std::byte* best) {
  const auto wanted = load<Best>(best);
  const auto matches = [wanted](T x) -> int {
    const auto value = convert<Best>(x);
    return (value == wanted) | (value != value);  // NOLINT(misc-redundant-expression): NaN
  };
  constexpr std::int64_t kGroup = 32;
  std::int64_t i = 0;
  for (; std::is_arithmetic_v<T> && stride == sizeof(T) && i + kGroup < count; i += kGroup) {
    int found = 0;
#pragma GCC unroll 1
    for (std::int64_t k = 0; k < kGroup; ++k) found |= matches(element<T>(in, i + k));
    if (found != 0) break;
  }
  while (i + 1 < count && matches(load<T>(in + i * stride)) == 0) ++i;
  return i;
}

}  // namespace

RowFunction plain_row(ElementOp op, DType dtype) {
  static constexpr auto kRows = rows_of_ops(std::make_index_sequence<kElementOps.size()>());
  return kRows[static_cast<std::size_t>(op)][static_cast<std::size_t>(dtype)];
}

Folds plain_folds(ReduceOp op, DType dtype) {
  return visit_op<4>(op, [&]<ReduceOp kOp>(std::integral_constant<ReduceOp, kOp>) {
    return visit_dtype(dtype, []<class T>(T) -> Folds {
      constexpr DType kDType = kElementDType<T>;
      constexpr bool kCarried = kOp == ReduceOp::sum || kOp == ReduceOp::prod
                                    ? sum_dtype_of(kDType) == kDType
                                    : (kind_of(kDType) & kReals) != 0 && !kIsSmallFloat<T>;
      if constexpr (kCarried) {
        return {fold_rows<kOp, T>, fold_columns<kOp, T>, plain_row(kCombiningOp<kOp>, kDType)};
      } else {
        return {};
      }
    });
  });
}

ArgLoops arg_loops(ReduceOp op, DType dtype) {
  return visit_dtype(dtype, [&]<class T>(T) -> ArgLoops {
    if constexpr ((kind_of(kElementDType<T>) & kOrdered) != 0) {
      using Best = std::conditional_t<std::is_same_v<T, Bool>, std::uint8_t, ComputeType<T>>;
      return {op == ReduceOp::max ? keep_best<ReduceOp::max, Best> : keep_best<ReduceOp::min, Best>,
              locate<T, Best>};
    } else {
      return {};
    }
  });
}

}  // namespace stridemesh::detail::cpu
