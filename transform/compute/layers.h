#pragma once

// The layers that normalize rows, for DenseTensor and DistTensor alike. Where a row is sharded,
// its ranks exchange two numbers for it and never the row.

#include <cstdint>
#include <optional>
#include <type_traits>

#include <stridemesh/transform/compute/matmul.h>
#include <stridemesh/transform/compute/reductions.h>
#include <stridemesh/transform/indexing/keys.h>

namespace stridemesh {

/// How a loss joins the losses of its rows.
enum class Reduction : std::uint8_t { mean, sum, none };

/// A tensor that may be left out. It takes no part in deducing T.
template <class T>
using OptionalTensor = std::optional<std::type_identity_t<T>>;

namespace detail {

/// The last dims of `shape`, which must be `normalized_shape`.
Dims normalized_dims(std::string_view op, const Dims& shape, const Dims& normalized_shape);
/// The dim of the logits that the target lacks.
int class_dim(std::string_view op, const Dims& logits, const Dims& target);

/// The rows of x along `dim`, each less its largest element, so that exp cannot overflow.
template <TensorLike T>
struct ShiftedRows {
  ReducedDims over;
  T values;

  ShiftedRows(std::string_view op, const T& x, std::int64_t dim)
      : over(op, x.shape(), {dim}), values(x) {
    check_kind(op, x.dtype(), kFloats);
    const T wide = widened(op, x);
    values = wide - over.statistic(wide, ReduceOp::max);
  }

  T log_of_sum() const { return log(over.statistic(exp(values), ReduceOp::sum)); }
  T probabilities() const {
    const T powers = exp(values);
    return div_(powers, over.statistic(powers, ReduceOp::sum));
  }
};

/// The rows of x with mean 0 and variance 1.
template <TensorLike T>
struct NormalizedRows {
  ReducedDims over;
  T values;
  T inverse_deviation;

  NormalizedRows(std::string_view op, const T& x, const Dims& normalized_shape,
                 const std::optional<T>& weight, const std::optional<T>& bias, double eps)
      : over(op, x.shape(), normalized_dims(op, x.shape(), normalized_shape)),
        values(x),
        inverse_deviation(x) {
    check_kind(op, x.dtype(), kFloats);
    for (const std::optional<T>& parameter : {weight, bias}) {
      if (!parameter) continue;
      ComputeOps<T>::check_together(op, x, *parameter);
      check_kind(op, parameter->dtype(), kFloats);
      if (parameter->shape() != normalized_shape) {
        fail<ValueError>(op, "the weight and bias must have the normalized shape ",
                         normalized_shape, ", not ", parameter->shape());
      }
    }
    const T wide = widened(op, x);
    values = wide - mean_of(wide);
    inverse_deviation = rsqrt(mean_of(values * values) + eps);
    values *= inverse_deviation;
  }

  T mean_of(const T& terms) const { return over.statistic(terms, ReduceOp::sum) / over.count(); }
};

/// The checked target of a classification, lined up with the logits.
template <TensorLike T>
struct Classes {
  int dim;
  T ids;      ///< With size 1 in `dim`.
  T counted;  ///< False in the rows that are ignored.

  Classes(std::string_view op, const T& logits, const T& target, std::int64_t ignore_index)
      : dim(class_dim(op, logits.shape(), target.shape())), ids(target), counted(target) {
    using Ops = ComputeOps<T>;
    Ops::check_together(op, logits, target);
    check_kind(op, logits.dtype(), kFloats);
    if (kind_of(target.dtype()) != kIntegers) {
      fail<TypeError>(op, "the target must hold integer classes, not ", target.dtype());
    }
    ids = Ops::placed_like(op, logits, unsqueeze(target, dim));
    if (checks_indices()) Ops::check_classes(op, ids, logits.shape()[dim], ignore_index);
    counted = ne(ids, ignore_index);
  }

  /// How many rows are not ignored.
  T count(std::string_view op) const { return ComputeOps<T>::settled(op, sum(counted)); }

  /// True at each row's own class.
  T marks(const T& logits) const { return eq(ComputeOps<T>::positions(logits, dim), ids); }
};

}  // namespace detail

template <TensorLike T>
T softmax(const T& x, std::int64_t dim) {
  return to(detail::ShiftedRows<T>("softmax", x, dim).probabilities(), x.dtype());
}

template <TensorLike T>
T log_softmax(const T& x, std::int64_t dim) {
  const detail::ShiftedRows<T> rows("log_softmax", x, dim);
  return to(sub_(rows.values, rows.log_of_sum()), x.dtype());
}

/// Normalizes over the last dims, which have `normalized_shape`, and then scales and shifts.
template <TensorLike T>
T layer_norm(const T& x, const Dims& normalized_shape,
             const OptionalTensor<T>& weight = std::nullopt,
             const OptionalTensor<T>& bias = std::nullopt, double eps = 1e-5) {
  const T result =
      detail::NormalizedRows<T>("layer_norm", x, normalized_shape, weight, bias, eps).values;
  if (weight) result *= *weight;
  if (bias) result += *bias;
  return to(result, x.dtype());
}

/// The loss of logits (rows, classes, ...) for the integer classes `target` (rows, ...). Rows whose
/// class is `ignore_index` count for nothing; any other class out of range is an IndexError.
template <TensorLike T, TensorLike Target>
T cross_entropy(const T& logits, const Target& target, Reduction reduction = Reduction::mean,
                std::int64_t ignore_index = -100) {
  constexpr std::string_view kOp = "cross_entropy";
  const detail::Classes<T> classes(kOp, logits, detail::as_operand<T>(kOp, target, logits),
                                   ignore_index);
  const detail::ShiftedRows<T> rows(kOp, logits, classes.dim);
  const T spread = where(classes.counted, rows.log_of_sum(), 0);
  const T own = where(classes.marks(logits) & classes.counted, rows.values, 0);
  if (reduction == Reduction::none) {
    return rows.over.finish(spread - rows.over.statistic(own, ReduceOp::sum), logits.dtype(),
                            false);
  }
  using Ops = detail::ComputeOps<T>;
  const T total = Ops::settled(kOp, sum(spread)) - Ops::settled(kOp, sum(own));
  return to(reduction == Reduction::sum ? total : total / classes.count(kOp), logits.dtype());
}

}  // namespace stridemesh
