#pragma once

// Reductions, for DenseTensor and DistTensor alike. Floats narrower than float32 are carried in
// float32 and rounded once. Over a sharded dim the result may be Partial: the ranks reduce it when
// an op needs its value.

#include <algorithm>
#include <cmath>
#include <concepts>
#include <optional>

#include <stridemesh/transform/compute/elementwise.h>

namespace stridemesh {

/// One dim or several. As in PyTorch, none means all.
struct DimList : Dims {
  using Dims::Dims;
  DimList() = default;
  DimList(std::int64_t dim) : Dims{dim} {}
  DimList(const Dims& dims) : Dims(dims) {}
  /// A `keepdim` in the wrong place would name dim 0 or 1.
  template <std::same_as<bool> Flag>
  DimList(Flag) = delete;
};

namespace detail {

/// The dims that one op reduces.
class ReducedDims {
 public:
  ReducedDims(std::string_view op, const Dims& shape, const Dims& dims);

  const Dims& dims() const { return dims_; }
  /// How many elements go into each of the result's.
  std::int64_t count() const { return count_; }
  /// For the ops that have no identity.
  void check_not_empty() const;

  template <TensorLike T>
  T reduce(const T& x, ReduceOp how) const {
    return ComputeOps<T>::reduce(op_, x, how, dims_);
  }

  /// reduce(), with nothing left Partial.
  template <TensorLike T>
  T statistic(const T& x, ReduceOp how) const {
    return ComputeOps<T>::settled(op_, reduce(x, how));
  }

  /// The op's result, from one in which the dims still have size 1.
  template <TensorLike T>
  T finish(T kept, DType dtype, bool keepdim) const {
    if (kept.dtype() != dtype) kept = to(ComputeOps<T>::settled(op_, kept), dtype);
    for (int k = dims_.ndim() - 1; k >= 0 && !keepdim; --k) kept = select(kept, dims_[k], 0);
    return kept;
  }

 private:
  std::string_view op_;
  Dims shape_;
  Dims dims_;  // In increasing order.
  std::int64_t count_ = 1;
};

template <TensorLike T>
T reduction(ReduceOp how, const T& x, const Dims& dims, bool keepdim) {
  const std::string_view op = reduction_name(how);
  const bool compares = how == ReduceOp::max || how == ReduceOp::min;
  check_kind(op, x.dtype(), compares ? kOrdered : kAllKinds);
  const ReducedDims over(op, x.shape(), dims);
  if (compares) over.check_not_empty();
  const T kept = over.reduce(x, how);
  return over.finish(kept, is_floating_point(x.dtype()) ? x.dtype() : kept.dtype(), keepdim);
}

template <TensorLike T>
T search(ReduceOp how, const T& x, std::optional<std::int64_t> dim, bool keepdim) {
  const std::string_view op = search_name(how);
  check_kind(op, x.dtype(), kOrdered);
  const ReducedDims over(op, x.shape(), dim ? Dims{*dim} : Dims{});
  over.check_not_empty();
  std::optional<int> along;
  if (over.dims().size() == 1) along = static_cast<int>(over.dims()[0]);
  return over.finish(ComputeOps<T>::find_best(op, x, how, along), DType::int64, keepdim);
}

template <TensorLike T>
T truth(std::string_view op, ReduceOp how, const T& x, const Dims& dims, bool keepdim) {
  const ReducedDims over(op, x.shape(), dims);
  return over.finish(over.reduce(to(x, DType::bool_), how), DType::bool_, keepdim);
}

template <TensorLike T>
T squared_magnitude(const T& x) {
  const T size = is_complex(x.dtype()) ? abs(x) : x;
  return size * size;
}

}  // namespace detail

/// Bool and integers give int64, which wraps.
template <TensorLike T>
T sum(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::reduction(ReduceOp::sum, x, dims, keepdim);
}

template <TensorLike T>
T prod(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::reduction(ReduceOp::prod, x, dims, keepdim);
}

/// These two keep NaN, and refuse a dim of size 0.
template <TensorLike T>
T amax(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::reduction(ReduceOp::max, x, dims, keepdim);
}

template <TensorLike T>
T amin(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::reduction(ReduceOp::min, x, dims, keepdim);
}

/// The global index of the first largest element, or of the first NaN. Without `dim` it counts
/// through all elements in row-major order.
template <TensorLike T>
T argmax(const T& x, std::optional<std::int64_t> dim = std::nullopt, bool keepdim = false) {
  return detail::search(ReduceOp::max, x, dim, keepdim);
}

template <TensorLike T>
T argmin(const T& x, std::optional<std::int64_t> dim = std::nullopt, bool keepdim = false) {
  return detail::search(ReduceOp::min, x, dim, keepdim);
}

template <TensorLike T>
T any(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::truth("any", ReduceOp::max, x, dims, keepdim);
}

template <TensorLike T>
T all(const T& x, const DimList& dims = {}, bool keepdim = false) {
  return detail::truth("all", ReduceOp::min, x, dims, keepdim);
}

/// The mean of no elements is NaN.
template <TensorLike T>
T mean(const T& x, const DimList& dims = {}, bool keepdim = false) {
  detail::check_kind("mean", x.dtype(), detail::kInexact);
  const detail::ReducedDims over("mean", x.shape(), dims);
  return over.finish(over.reduce(x, ReduceOp::sum) / over.count(), x.dtype(), keepdim);
}

/// The squared distances from the mean, summed and divided by their number less `correction`.
template <TensorLike T>
T var(const T& x, const DimList& dims = {}, bool keepdim = false, double correction = 1) {
  detail::check_kind("var", x.dtype(), detail::kInexact);
  const detail::ReducedDims over("var", x.shape(), dims);
  const T wide = detail::widened("var", x);
  const T centred = wide - over.statistic(wide, ReduceOp::sum) / over.count();
  const double divisor = std::max(static_cast<double>(over.count()) - correction, 0.0);
  return over.finish(over.reduce(detail::squared_magnitude(centred), ReduceOp::sum) / divisor,
                     detail::real_dtype_of(x.dtype()), keepdim);
}

/// The vector p-norm. `p` may be infinite, and 0 counts the elements that are not 0.
template <TensorLike T>
T norm(const T& x, double p = 2, const DimList& dims = {}, bool keepdim = false) {
  detail::check_kind("norm", x.dtype(), detail::kInexact);
  const detail::ReducedDims over("norm", x.shape(), dims);
  if (std::isinf(p)) over.check_not_empty();
  const T wide = detail::widened("norm", x);
  const auto total = [&](const T& terms) { return over.statistic(terms, ReduceOp::sum); };
  const auto kept = [&] {
    if (std::isinf(p)) return over.reduce(abs(wide), p > 0 ? ReduceOp::max : ReduceOp::min);
    if (p == 0) return total(ne(wide, 0));
    if (p == 1) return total(abs(wide));
    if (p == 2) return sqrt(total(detail::squared_magnitude(wide)));
    return pow(total(pow_(abs(wide), p)), 1 / p);
  };
  return over.finish(kept(), detail::real_dtype_of(x.dtype()), keepdim);
}

}  // namespace stridemesh
