#pragma once

/// @file
/// Reductions return a new tensor. `dims` is one dim, a list, or `{}` for all, and with `keepdim`
/// they stay with size 1. Floats narrower than float32 are carried in float32 and rounded once. A
/// dim that is out of range throws IndexError, and one that is named twice throws ValueError.
/// @communicates Over a sharded dim the result may be Partial, and the ranks reduce it when an op
///     needs its value.
///
/// @code
/// const sm::DistTensor totals = sm::sum(x, 0);
/// assert(totals.dist_attr().pending() == sm::ReduceOp::sum);
/// assert(sm::item(totals[0])->to<float>() == 36);
/// @endcode

#include <optional>

#include <stridemesh/transform/ops/elementwise.h>

namespace stridemesh {

#define STRIDEMESH_REDUCTION(name, definition)                             \
  namespace detail {                                                       \
  extern const OpDef& definition; /* NOLINT(bugprone-macro-parentheses) */ \
  }                                                                        \
  template <TensorLike T>                                                  \
  T name(const T& x, const DimList& dims = {}, bool keepdim = false) {     \
    return detail::run_op(detail::definition, x, dims, keepdim);           \
  }

/// The sum() and the prod() of the elements. Bool and integers give int64, which wraps.
STRIDEMESH_REDUCTION(sum, kSumOp)
STRIDEMESH_REDUCTION(prod, kProdOp)
/// amax() is the largest element, and amin() the smallest. They keep NaN.
/// @throws ValueError if a reduced dim has size 0.
STRIDEMESH_REDUCTION(amax, kAmaxOp)
STRIDEMESH_REDUCTION(amin, kAminOp)
/// The mean of no elements is NaN.
STRIDEMESH_REDUCTION(mean, kMeanOp)

#undef STRIDEMESH_REDUCTION

namespace detail {
extern const OpDef &kArgmaxOp, &kArgminOp, &kVarOp, &kNormOp, &kCumsumOp, &kAnyOp, &kAllOp;
}  // namespace detail

/// Whether any() element is not 0, and whether all() are not.
template <TensorLike T>
T any(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::run_as<T>("any", detail::kAnyOp, x, dims.empty() ? OpArg() : dims, keepdim);
}

template <TensorLike T>
T all(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::run_as<T>("all", detail::kAllOp, x, dims.empty() ? OpArg() : dims, keepdim);
}

/// argmax() is the global index of the first largest element, and argmin() that of the first
/// smallest. A NaN comes before both.
/// @param dim Without it, the index counts through all elements in row-major order.
/// @communicates Over a sharded dim, a value and an index for each result.
template <TensorLike T>
T argmax(const T& x, std::optional<std::int64_t> dim = std::nullopt, bool keepdim = false) {
  return detail::run_op(detail::kArgmaxOp, x, dim, keepdim);
}

template <TensorLike T>
T argmin(const T& x, std::optional<std::int64_t> dim = std::nullopt, bool keepdim = false) {
  return detail::run_op(detail::kArgminOp, x, dim, keepdim);
}

/// The squared distances from the mean, summed and divided by their number less `correction`.
template <TensorLike T>
T var(const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1) {
  return detail::run_op(detail::kVarOp, x, dims, keepdim, correction);
}

/// The vector p-norm. `p` may be infinite, and 0 counts the elements that are not 0.
template <TensorLike T>
T norm(const T& x, double p = 2, const DimList& dims = {}, bool keepdim = false) {
  return detail::run_op(detail::kNormOp, x, p, dims, keepdim);
}

/// The running sums along `dim`. Bool and integers give int64.
/// @communicates Along a sharded dim, each rank sends the total of its shard to the others.
template <TensorLike T>
T cumsum(const T& x, std::int64_t dim) {
  return detail::run_op(detail::kCumsumOp, x, dim);
}

namespace detail {

/// The dims that one op reduces.
class ReducedDims {
 public:
  ReducedDims(std::string_view op, const Dims& shape, const Dims& dims);

  /// In increasing order.
  const Dims& dims() const { return dims_; }
  /// How many elements go into each of the result's.
  std::int64_t count() const { return count_; }
  /// For the ops that have no identity.
  void check_not_empty() const;
  Dims result_shape(bool keepdim) const;
  OpRule rule(DType dtype, bool keepdim) const;

  /// Sums and products come in the dtype that carries them.
  AnyTensor reduce(const AnyTensor& x, ReduceOp how, bool keepdim = true) const;
  /// reduce(), with nothing left Partial.
  AnyTensor statistic(const AnyTensor& x, ReduceOp how) const;
  /// A tensor of the result's shape as one that broadcasts to x, and lies beside it.
  AnyTensor beside_input(const AnyTensor& x, AnyTensor reduced) const;

 private:
  std::string_view op_;
  Dims shape_;
  Dims dims_;
  std::int64_t count_ = 1;
};

}  // namespace detail
}  // namespace stridemesh
