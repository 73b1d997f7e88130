// Highway includes this file again for each instruction set.

#include <array>
#include <limits>
#include <utility>

#include <stridemesh/kernels/cpu/compute/row_templates.h>
#include <stridemesh/kernels/cpu/compute/targets.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "stridemesh/kernels/cpu/compute/vector_loops.cpp"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/highway.h>

#undef STRIDEMESH_HAS_VECTORS
#define STRIDEMESH_HAS_VECTORS (HWY_NATIVE_FMA && HWY_HAVE_FLOAT64)

#include <stridemesh/kernels/cpu/compute/vector_creation.inc>
#if STRIDEMESH_HAS_VECTORS
#include <stridemesh/kernels/cpu/compute/vector_folds.inc>
#include <stridemesh/kernels/cpu/compute/vector_math.inc>
#endif
#include <stridemesh/kernels/cpu/compute/vector_scores.inc>

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE {

#if STRIDEMESH_HAS_VECTORS
template <ElementOp kOp, class T>
HWY_FLATTEN void simple_row(const Pointers& rows, std::int64_t count) {
  element_row<kOp, T>(rows, count);
}

template <ElementOp kOp, class T>
constexpr RowFunction vector_row() {
  constexpr bool kCallsLibrary = kOp >= ElementOp::floor_divide && kOp <= ElementOp::pow;
  if constexpr (kServes<kOp, T> && is_simple(kOp)) {
    return simple_row<kOp, T>;
  } else if constexpr (kServes<kOp, T> && std::is_same_v<T, float> && !kCallsLibrary) {
    return math::row<kOp>;
  } else {
    return nullptr;
  }
}

/// For each op, the rows of float32 and float64.
template <std::size_t... kOps>
constexpr auto vector_rows(std::index_sequence<kOps...> /*ops*/) {
  return std::array{std::array{vector_row<static_cast<ElementOp>(kOps), float>(),
                               vector_row<static_cast<ElementOp>(kOps), double>()}...};
}

RowFunction find_row(ElementOp op, DType dtype) {
  static constexpr auto kRows = vector_rows(std::make_index_sequence<kElementOps.size()>());
  if (dtype != DType::float32 && dtype != DType::float64) return plain_row(op, dtype);
  const RowFunction row = kRows[static_cast<std::size_t>(op)][dtype == DType::float64 ? 1 : 0];
  return row != nullptr ? row : plain_row(op, dtype);
}

template <ReduceOp kOp, class T>
Folds float_folds() {
  return {folds::each_row<kOp, T>, folds::each_column<kOp, T>,
          find_row(kCombiningOp<kOp>, kElementDType<T>)};
}

Folds find_folds(ReduceOp op, DType dtype) {
  if (!is_floating_point(dtype)) return plain_folds(op, dtype);
  return visit_op<4>(op, [&]<ReduceOp kOp>(std::integral_constant<ReduceOp, kOp>) {
    return dtype == DType::float32 ? float_folds<kOp, float>() : float_folds<kOp, double>();
  });
}
#else
RowFunction find_row(ElementOp op, DType dtype) { return plain_row(op, dtype); }
Folds find_folds(ReduceOp op, DType dtype) { return plain_folds(op, dtype); }
#endif

template <int kHalves, class T>
HWY_FLATTEN void power_row(const Pointers& rows, std::int64_t count) {
  const Pointers at = rows;
  STRIDEMESH_INDEPENDENT_STEPS
  for (std::int64_t i = 0; i < count; ++i) {
    set_element(at[0], i, fixed_power<kHalves>(element<T>(at[1], i)));
  }
}

template <int... kHalves>
RowFunction find_power(double exponent, DType dtype) {
  constexpr std::array kExponents{kHalves / 2.0 ...};
  constexpr std::array kFloatRows{power_row<kHalves, float>...};
  constexpr std::array kDoubleRows{power_row<kHalves, double>...};
  for (std::size_t i = 0; i < kExponents.size(); ++i) {
    if (exponent == kExponents[i]) return dtype == DType::float32 ? kFloatRows[i] : kDoubleRows[i];
  }
  return nullptr;
}

constexpr VectorLoops kVectorLoops{find_row,
                                   find_power<-4, -2, -1, 1, 2, 4, 6>,
                                   find_folds,
                                   find_random,
                                   range<std::int64_t>,
                                   range<double>,
                                   {scores::weights, scores::gradients}};

void get_vector_loops(const VectorLoops** loops) { *loops = &kVectorLoops; }

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridemesh::detail::cpu {

HWY_EXPORT(get_vector_loops);

const VectorLoops& vector_loops() {
  const VectorLoops* loops = nullptr;
  HWY_DYNAMIC_DISPATCH(get_vector_loops)(&loops);
  return *loops;
}

}  // namespace stridemesh::detail::cpu
#endif
