#pragma once

/// @file
/// Ops on sparse rows, dense or sharded. Their ids lie in [0, height), and any other throws
/// IndexError. On a mesh, they communicate as index_add_() does.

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

/// Checks the ids. It moves no rows.
template <TensorLike T>
void validate(const SelectedRowsOf<T>& sparse) {
  using Ops = detail::IndexOps<T>;
  Ops::check(detail::select_rows("validate", Ops::stand_in(sparse), sparse));
}

/// New sparse rows of the same value, with each id once and in increasing order.
/// @throws ValueError if the values require a gradient, outside no_grad().
template <TensorLike T>
SelectedRowsOf<T> merge_duplicates(const SelectedRowsOf<T>& sparse) {
  using Ops = detail::IndexOps<T>;
  if (detail::is_recorded(sparse.values())) {
    detail::fail<ValueError>("merge_duplicates", "it has no gradient; call it under no_grad()");
  }
  return Ops::collect(detail::select_rows("merge_duplicates", Ops::stand_in(sparse), sparse),
                      sparse.values());
}

/// `table += alpha * sparse`. It touches only the rows that are named.
/// @return The table.
/// @throws ValueError if the shapes differ.
///
/// @code
/// const sm::SelectedRows update(sm::from_vector<int>({3, 3}), sm::ones({2, 6}), /*height=*/4);
/// sm::sparse_add_(x, update, -0.5);
/// assert(sm::item(x[{3, 0}])->to<float>() == 17);
/// @endcode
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

/// A new tensor with the value that `sparse` stands for.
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
