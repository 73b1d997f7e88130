#include <stridemesh/dense/trace.h>
#include <stridemesh/kernels/index_ops.h>
#include <stridemesh/kernels/key_groups.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/dense_ops.h>
#include <stridemesh/transform/indexing/rows.h>

namespace stridemesh::detail {
namespace {

using Ops = IndexOps<DenseTensor>;

DenseTensor keys_of(const Selection<DenseTensor>& selection, bool check = checks_indices()) {
  return make_keys(selection.op, selection.ids, selection.items, selection.table.shape(), check);
}

/// `values` with a row for each item. They are cast before they are broadcast.
DenseTensor rows_of(const Selection<DenseTensor>& selection, const DenseTensor& values,
                    bool accumulate) {
  check_has_storage(selection.op, values);
  const DType dtype = update_dtype(selection.table.dtype(), values.dtype(), accumulate);
  return permute(broadcast_source(selection.op, to(values, dtype), selection.shape),
                 selection.to_rows);
}

}  // namespace

bool needs_scaling(std::string_view op, const Scalar& alpha, DType dtype) {
  const Scalar wide = alpha.to(DType::complex128);
  if (std::equal(wide.data(), wide.data() + element_size(wide.dtype()),
                 Scalar(1).to(wide.dtype()).data())) {
    return false;
  }
  if (is_floating_point(alpha.dtype()) && !is_floating_point(dtype) && !is_complex(dtype)) {
    fail<TypeError>(op, "alpha must be an integer for ", dtype, ", but it is ", alpha);
  }
  checked_cast(op, alpha, accumulator_of(dtype));
  return true;
}

DenseTensor Ops::operand(std::string_view op, const T& /*x*/, const T& value) {
  check_has_storage(op, value);
  return value;
}

DenseTensor Ops::operand(std::string_view op, const T& x, const Scalar& value) {
  return full({}, checked_cast(op, value, x.dtype()), x.dtype(), x.device());
}

DenseTensor Ops::scaled(std::string_view op, const T& values, const Scalar& alpha, DType dtype) {
  if (!needs_scaling(op, alpha, dtype)) return values;
  const DType carried = accumulator_of(dtype);
  const DenseTensor terms = to(values, carried);
  DenseTensor result = values.dtype() == carried ? empty_like(terms) : terms;
  combine_into(result, terms, expand(full({}, alpha, carried, values.device()), values.shape()),
               ReduceOp::prod);
  return result;
}

DenseTensor Ops::stand_in(const SelectedRows& sparse) {
  return {{}, sparse.values().dtype(), sparse.shape(), Geometry::dense(sparse.shape()).strides};
}

Selection<DenseTensor> Ops::resolve(std::string_view op, const T& x,
                                    std::span<const AdvancedIndex<T>> entries) {
  return SelectionBuilder<T>(op, x, entries).finish();
}

void Ops::check(const Selection<T>& selection) { keys_of(selection, true); }

DenseTensor Ops::read(const Selection<T>& selection, Items items) {
  const TraceScope span(selection.op);
  const DenseTensor& table = selection.table;
  check_has_storage(selection.op, table);
  DenseTensor keys = keys_of(selection);
  if (items == Items::last_of_each_key) {
    const KeyGroups groups(from_list(keys));
    std::vector<std::int64_t> winners(keys.numel(), kNoKey);
    for (std::size_t i = 0; i < groups.last.size(); ++i) {
      winners[groups.last[i]] = groups.distinct[i];
    }
    keys = to_list(winners, table.device());
  }
  DenseTensor result = empty(selection.shape, table.dtype(), table.device());
  get_rows(permute(result, selection.to_rows), table, selection.key_dims(), keys);
  if (selection.leader) DenseAccess::share_lod(result, *selection.leader);
  return result;
}

void Ops::write(const Selection<T>& selection, const T& values, bool accumulate) {
  const TraceScope span(selection.op);
  const DenseTensor& table = selection.table;
  check_writable(selection.op, table);
  const DenseTensor rows = rows_of(selection, to(values, table.device()), accumulate);
  (accumulate ? add_rows : put_rows)(table, selection.key_dims(), keys_of(selection), rows);
}

SelectedRows Ops::collect(const Selection<T>& selection, const T& values) {
  const TraceScope span(selection.op);
  return merge_rows(selection.op, rows_of(selection, values, true), selection.items.ndim(),
                    from_list(keys_of(selection)), selection.table.size(0),
                    selection.table.dtype());
}

}  // namespace stridemesh::detail
