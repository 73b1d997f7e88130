#pragma once

// The indexing kernels that every back end offers.
//
// Any index is first reduced to keys. A table's first k dims are indexed, a key counts through them
// in row-major order, and what it selects is a row. `rows` has one row for each key: its last dims
// are those of a row, and its first ones run through the keys in row-major order. Both tensors may
// have any strides; they share no element and are not empty. Key -1 selects nothing.
//
//   op              tensors                  attributes     effect
//   index_get       rows, table, keys        k              rows[i] = table[keys[i]], or zeros
//   index_put       table, rows, keys        k              table[keys[i]] = rows[i]; the last wins
//   index_add       table, rows, keys        k              table[keys[i]] += rows[i], in a fixed
//                                                           order, carried in accumulator_of()
//   index_keys      keys, ids                size, lowest   keys[i] = extend_key(keys[i], ids[i]);
//                                                           one more key is set to 1 if any is -1
//   index_digits    digits, keys             unit, size     digits[i] = keys[i] / unit % size
//   mask_counts     counts, mask                            true elements in each tile of the mask
//   mask_positions  positions, mask, starts                 where they are, from each tile's start
//
// A mask is contiguous bool. Everything else but tables and rows is contiguous int64.

#include <vector>

#include <stridemesh/kernels/registry.h>

namespace stridemesh::detail {

inline constexpr std::int64_t kNoKey = -1;
inline constexpr std::int64_t kMaskTile = 4096;

/// Appends an index into a dim of `size`, unless it is outside [lowest, size).
STRIDEMESH_HOST_DEVICE inline std::int64_t extend_key(std::int64_t key, std::int64_t id,
                                                      std::int64_t size, std::int64_t lowest) {
  if (key < 0 || id < lowest || id >= size) return kNoKey;
  return key * size + (id < 0 ? id + size : id);
}

struct IndexFunctions {
  KernelFunction get;
  KernelFunction put;
  KernelFunction add;
  KernelFunction keys;
  KernelFunction digits;
  KernelFunction mask_counts;
  KernelFunction mask_positions;
};

IndexFunctions cpu_index_functions();
IndexFunctions cuda_index_functions();

/// `kernels`, and each function with its op's name and needs.
std::vector<Kernel> with_index_kernels(std::vector<Kernel> kernels, DeviceType backend,
                                       const IndexFunctions& functions);

}  // namespace stridemesh::detail
