#pragma once

// Ops on SelectedRows, dense or sharded. Its ids lie in [0, height): negative ones do not wrap.

#include <stridemesh/transform/indexing/dense_ops.h>
#include <stridemesh/transform/ops/indexing.h>
#include <stridemesh/transform/ops/view_grads.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh {
namespace detail {

template <TensorLike T, class S>
Selection<T> select_rows(std::string_view op, const T& table, const SelectedRowsOf<S>& sparse) {
  if (table.shape() != sparse.shape()) {
    fail<ValueError>(op, "the table has shape ", table.shape(), ", but the rows are of shape ",
                     sparse.shape());
  }
  Selection<T> selection = IndexOps<T>::resolve(op, table, AdvancedIndices<T>{sparse.rows()});
  selection.ids[0].wraps = false;
  return selection;
}

}  // namespace detail

/// Throws IndexError if an id is out of range.
template <TensorLike T>
void validate(const SelectedRowsOf<T>& sparse) {
  using Ops = detail::IndexOps<T>;
  Ops::check(detail::select_rows("validate", Ops::stand_in(sparse), sparse));
}

/// The same value with each id once, in increasing order.
template <TensorLike T>
SelectedRowsOf<T> merge_duplicates(const SelectedRowsOf<T>& sparse) {
  using Ops = detail::IndexOps<T>;
  if (detail::is_recorded(sparse.values())) {
    detail::fail<ValueError>("merge_duplicates", "it has no gradient; call it under no_grad()");
  }
  return Ops::collect(detail::select_rows("merge_duplicates", Ops::stand_in(sparse), sparse),
                      sparse.values());
}

/// table += alpha * sparse. It touches only the rows that are named. Returns the table.
template <TensorLike T, TensorLike S>
T sparse_add_(const T& table, const SelectedRowsOf<S>& sparse, const Scalar& alpha = 1) {
  using Ops = detail::IndexOps<T>;
  constexpr std::string_view kOp = "sparse_add_";
  if (detail::is_recorded(table) || detail::is_recorded(sparse.values())) {
    Ops::check(detail::select_rows(kOp, table, sparse));
    return index_add_(table, 0, sparse.rows(), sparse.values(), alpha);
  }
  const detail::Selection<T> selection = detail::select_rows(kOp, table, sparse);
  const T values = Ops::operand(kOp, table, sparse.values());
  Ops::write(selection, Ops::scaled(kOp, values, alpha, table.dtype()), true);
  return table;
}

/// The tensor that `sparse` stands for.
template <TensorLike T>
T to_dense(const SelectedRowsOf<T>& sparse) {
  using Ops = detail::IndexOps<T>;
  T result = fill_(detail::new_grad(Ops::stand_in(sparse), sparse.values()), 0);
  if (detail::is_recorded(sparse.values())) return sparse_add_(result, sparse);
  Ops::write(detail::select_rows("to_dense", result, sparse), sparse.values(), true);
  return result;
}

/// embedding_grad as the rows that were read, each once and in increasing order. Of a sharded
/// table, each rank gets the rows that it owns.
template <TensorLike T, TensorLike I>
SelectedRowsOf<T> embedding_sparse_grad(const T& weight, const T& dout, const I& ids) {
  const SelectedRowsOf<AnyTensor> rows = detail::rows_read(
      "embedding_sparse_grad", AnyTensor(weight), AnyTensor(dout), AnyTensor(ids));
  return {rows.rows().as<T>(), rows.values().as<T>(), rows.height()};
}

}  // namespace stridemesh
