#include <array>

#include <stridemesh/kernels/key_groups.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/keys.h>
#include <stridemesh/transform/indexing/rows.h>

namespace stridemesh::detail {
namespace {

void run(std::string_view op, const DenseTensor& out, const DenseTensor& in, int key_dims,
         const DenseTensor& keys) {
  if (out.numel() == 0 || in.numel() == 0) return;
  find_kernel(op, out.device().type, out.dtype())
      .function(
          std::array{out, may_share_memory(out, in) ? snapshot(in) : in, to(keys, out.device())},
          std::array{Scalar(key_dims)});
}

}  // namespace

void get_rows(const DenseTensor& rows, const DenseTensor& table, int key_dims,
              const DenseTensor& keys) {
  if (table.numel() == 0) fill_(rows, 0);
  run("index_get", rows, table, key_dims, keys);
}

void put_rows(const DenseTensor& table, int key_dims, const DenseTensor& keys,
              const DenseTensor& rows) {
  run("index_put", table, rows, key_dims, keys);
}

void add_rows(const DenseTensor& table, int key_dims, const DenseTensor& keys,
              const DenseTensor& rows) {
  if (rows.dtype() == table.dtype()) return run("index_add", table, rows, key_dims, keys);
  // The rows that change are widened, added to and rounded once.
  const KeyGroups groups(from_list(keys));
  const DenseTensor distinct = to_list(groups.distinct, table.device());
  const DenseTensor changed =
      empty(joined_dims("index_add", {distinct.numel()}, table.shape(), key_dims), table.dtype(),
            table.device());
  get_rows(changed, table, key_dims, distinct);
  const DenseTensor sums = to(changed, rows.dtype());
  run("index_add", sums, rows, 1, to_list(groups.slots, table.device()));
  put_rows(table, key_dims, distinct, copy_(changed, sums));
}

DType update_dtype(DType table, DType given, bool accumulate) {
  return accumulate && given != table ? accumulator_of(table) : table;
}

DenseTensor sum_rows(std::string_view op, const DenseTensor& rows, int item_dims,
                     std::span<const std::int64_t> slots, std::int64_t count) {
  const DType carried = accumulator_of(rows.dtype());
  DenseTensor sums = full(joined_dims(op, {count}, rows.shape(), item_dims),
                          identity_of(ReduceOp::sum, carried), carried, rows.device());
  add_rows(sums, 1, to_list(slots, rows.device()), to(rows, carried));
  return sums;
}

SelectedRows merge_rows(std::string_view op, const DenseTensor& rows, int item_dims,
                        std::span<const std::int64_t> keys, std::int64_t height, DType dtype) {
  const KeyGroups groups(keys);
  return {to_list(groups.distinct, rows.device()),
          to(sum_rows(op, rows, item_dims, groups.slots, std::ssize(groups.distinct)), dtype),
          height};
}

}  // namespace stridemesh::detail
