#pragma once

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh {

/// A tensor of `height` rows that is zero but for a few: `values[i]` belongs to row `rows[i]`. Ids
/// may come in any order, and the values of a repeated id add up. T is DenseTensor or DistTensor.
template <class T>
class SelectedRowsOf {
 public:
  /// Shares both tensors. It does not read the ids; validate() checks those.
  /// @throws TypeError unless `rows` holds integers.
  /// @throws ValueError unless it has one id for each row of `values`.
  SelectedRowsOf(T rows, T values, std::int64_t height)
      : rows_(std::move(rows)), values_(std::move(values)), height_(height) {
    constexpr std::string_view kOp = "SelectedRows";
    if (!is_integer(rows_.dtype())) {
      detail::fail<TypeError>(kOp, "the row ids must be integers, not ", rows_.dtype());
    }
    if (rows_.ndim() != 1 || values_.ndim() == 0 || values_.shape()[0] != rows_.shape()[0]) {
      detail::fail<ValueError>(kOp, "ids of shape ", rows_.shape(),
                               " do not give one id to each row of values of shape ",
                               values_.shape());
    }
    detail::check_shape(kOp, shape(), element_size(values_.dtype()));
  }

  /// rows(), values() and height() are the constructor's arguments.
  const T& rows() const { return rows_; }
  const T& values() const { return values_; }
  std::int64_t height() const { return height_; }

  /// The shape of the tensor that it stands for.
  Dims shape() const {
    Dims result = values_.shape();
    result[0] = height_;
    return result;
  }

 private:
  T rows_;
  T values_;
  std::int64_t height_;
};

/// Sparse rows on one device.
using SelectedRows = SelectedRowsOf<DenseTensor>;

}  // namespace stridemesh
