#pragma once

// Rows by key on one device, in the terms of kernels/index_ops.h. Keys may be on any device, and
// the rows that are written to the table may share memory with it.

#include <span>

#include <stridemesh/dense/selected_rows.h>

namespace stridemesh::detail {

void get_rows(const DenseTensor& rows, const DenseTensor& table, int key_dims,
              const DenseTensor& keys);

/// get_rows() into a new tensor.
DenseTensor rows_at(const DenseTensor& table, int key_dims, std::span<const std::int64_t> keys);

void put_rows(const DenseTensor& table, int key_dims, const DenseTensor& keys,
              const DenseTensor& rows);

/// `rows` has the table's dtype or its accumulator's. The second waits for the device.
void add_rows(const DenseTensor& table, int key_dims, const DenseTensor& keys,
              const DenseTensor& rows);

/// The dtype in which values of dtype `given` reach a table.
DType update_dtype(DType table, DType given, bool accumulate);

/// The distinct keys in increasing order, with the sums of their rows as `dtype`.
SelectedRows merge_rows(std::string_view op, const DenseTensor& rows, int item_dims,
                        std::span<const std::int64_t> keys, std::int64_t height, DType dtype);

}  // namespace stridemesh::detail
