#pragma once

#include <stridemesh/dense/selected_rows.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/indexing/masks.h>

namespace stridemesh::detail {

template <>
struct CountedMask<DenseTensor> {
  MaskKeys keys;

  std::int64_t count() const { return keys.count(); }
};

template <>
struct IndexOps<DenseTensor> {
  using T = DenseTensor;

  /// An index or a value as a T that goes with x.
  static T operand(std::string_view op, const T& x, const T& value);
  static T operand(std::string_view op, const T& x, const Scalar& value);
  /// `values` times `alpha`, in a dtype that is fit to be added to a table of `dtype`.
  static T scaled(std::string_view op, const T& values, const Scalar& alpha, DType dtype);
  /// Metadata alone, of the tensor that `sparse` stands for.
  static T stand_in(const SelectedRowsOf<T>& sparse);

  static CountedMask<T> count_mask(std::string_view op, const T& x, const T& mask);
  /// `assigned` is as for SelectionBuilder::finish().
  static Selection<T> resolve(std::string_view op, const T& x,
                              std::span<const AdvancedIndex<T>> entries,
                              const Dims* assigned = nullptr);
  /// Checks the ids, even under UncheckedIndices.
  static void check(const Selection<T>& selection);
  static T read(const Selection<T>& selection, Items items = Items::all);
  static void write(const Selection<T>& selection, const T& values, bool accumulate);
  /// What an accumulating write along dim 0 would add to the table, whose elements are not used.
  static SelectedRowsOf<T> collect(const Selection<T>& selection, const T& values);
};

/// False for 1. Refuses a factor that a table of `dtype` cannot take.
bool needs_scaling(std::string_view op, const Scalar& alpha, DType dtype);

}  // namespace stridemesh::detail
