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

/// `values` as rows, cast but not yet broadcast.
DenseTensor cast_rows(const Selection<DenseTensor>& selection, const DenseTensor& values,
                      bool accumulate) {
  check_has_storage(selection.op, values);
  return selection.as_rows(
      to(values, update_dtype(selection.table.dtype(), values.dtype(), accumulate)));
}

DenseTensor for_each_item(const Selection<DenseTensor>& selection, const DenseTensor& rows) {
  return expand(rows, joined_dims(selection.op, selection.items, selection.table.shape(),
                                  selection.key_dims()));
}

/// The keys of the items to be read.
DenseTensor keys_to_read(const Selection<DenseTensor>& selection, Items items) {
  DenseTensor keys = keys_of(selection);
  if (items == Items::all) return keys;
  const KeyGroups groups(from_list(keys));
  std::vector<std::int64_t> winners(keys.numel(), kNoKey);
  for (std::size_t i = 0; i < groups.last.size(); ++i) winners[groups.last[i]] = groups.distinct[i];
  return to_list(winners, selection.table.device());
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

CountedMask<DenseTensor> Ops::count_mask(std::string_view /*op*/, const T& /*x*/, const T& mask) {
  return {MaskKeys(mask)};
}

Selection<DenseTensor> Ops::resolve(std::string_view op, const T& x,
                                    std::span<const AdvancedIndex<T>> entries,
                                    const Dims* assigned) {
  return SelectionBuilder<T>(op, x, entries).finish(assigned);
}

void Ops::check(const Selection<T>& selection) { keys_of(selection, true); }

DenseTensor Ops::read(const Selection<T>& selection, Items items) {
  const TraceScope span(selection.op);
  const DenseTensor& table = selection.table;
  check_has_storage(selection.op, table);
  const DenseTensor keys = selection.mask ? DenseTensor() : keys_to_read(selection, items);
  DenseTensor result = empty(selection.shape, table.dtype(), table.device());
  const DenseTensor rows = permute(result, selection.to_rows);
  if (selection.mask) {
    get_masked(rows, table, selection.counted->keys);
  } else {
    get_rows(rows, table, selection.key_dims(), keys);
  }
  if (selection.leader) DenseAccess::share_lod(result, *selection.leader);
  return result;
}

void Ops::write(const Selection<T>& selection, const T& values, bool accumulate) {
  const TraceScope span(selection.op);
  const DenseTensor& table = selection.table;
  check_writable(selection.op, table);
  const DenseTensor rows = cast_rows(selection, to(values, table.device()), accumulate);
  if (selection.mask) {
    return put_masked(table,
                      selection.counted ? selection.counted->keys : MaskKeys(*selection.mask), rows,
                      accumulate);
  }
  (accumulate ? add_rows : put_rows)(table, selection.key_dims(), keys_of(selection),
                                     for_each_item(selection, rows));
}

SelectedRows Ops::collect(const Selection<T>& selection, const T& values) {
  const TraceScope span(selection.op);
  return merge_rows(selection.op, for_each_item(selection, cast_rows(selection, values, true)),
                    selection.items.ndim(), from_list(keys_of(selection)), selection.table.size(0),
                    selection.table.dtype());
}

}  // namespace stridemesh::detail
