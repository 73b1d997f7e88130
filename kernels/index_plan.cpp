#include <algorithm>
#include <cstdlib>

#include <stridemesh/kernels/index_plan.h>

namespace stridemesh::detail {

void IndexLoops::nest_in(const IndexLoop& loop) {
  if (loop.size == 1) return;
  if (!empty() && loop.stride.table == back().stride.table * back().size &&
      loop.stride.rows == back().stride.rows * back().size) {
    back().size *= loop.size;
  } else {
    push_back(loop);
  }
}

std::int64_t IndexLoops::count() const {
  std::int64_t total = 1;
  for (const IndexLoop& loop : *this) total *= loop.size;
  return total;
}

IndexPlan plan_index(Written written, std::span<const DenseTensor> tensors,
                     std::span<const Scalar> attributes) {
  const bool to_table = written == Written::table;
  const DenseTensor& table = tensors[to_table ? 0 : 1];
  const DenseTensor& rows = tensors[to_table ? 1 : 0];
  const int key_dims = attributes[0].to<int>();
  const int item_dims = rows.ndim() - (table.ndim() - key_dims);
  const std::int64_t element = element_size(table.dtype());

  IndexPlan plan;
  plan.table = table.raw_data();
  plan.rows = rows.raw_data();
  plan.keys = tensors[2].data<std::int64_t>();
  plan.count = tensors[2].numel();
  for (int d = key_dims - 1; d >= 0; --d) {
    plan.by_key.nest_in({table.shape()[d], {table.strides()[d] * element, 0}});
  }
  for (int d = item_dims - 1; d >= 0; --d) {
    plan.by_item.nest_in({rows.shape()[d], {0, rows.strides()[d] * element}});
  }

  const auto step = [&](const IndexLoop& loop) {
    return to_table ? loop.stride.table : loop.stride.rows;
  };
  std::int64_t key_step = INT64_MAX;
  for (const IndexLoop& loop : to_table ? plan.by_key : plan.by_item) {
    key_step = std::min(key_step, std::abs(step(loop)));
  }

  plan.run_bytes = element;
  const int first = to_table ? key_dims : item_dims;
  for (const std::int64_t d : dims_by_stride(DenseAccess::geometry(tensors[0]))) {
    if (d < first) continue;
    IndexLoop loop{tensors[0].shape()[d],
                   {table.strides()[d - first + key_dims] * element,
                    rows.strides()[d - first + item_dims] * element}};
    if (step(loop) < 0) {
      plan.table += (loop.size - 1) * loop.stride.table;
      plan.rows += (loop.size - 1) * loop.stride.rows;
      loop.stride = {-loop.stride.table, -loop.stride.rows};
    }
    if (loop.stride.table == plan.run_bytes && loop.stride.rows == plan.run_bytes) {
      plan.run_bytes *= loop.size;
    } else {
      (step(loop) < key_step ? plan.inner : plan.outer).nest_in(loop);
    }
  }
  return plan;
}

}  // namespace stridemesh::detail
