#pragma once

// Rows by mask on one device. A key takes eight times the memory of the element that it stands for,
// so a mask's keys are made a batch at a time.

#include <vector>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// The true elements of a mask, which are its items, in row-major order.
class MaskKeys {
 public:
  /// Counts them, which waits for the device.
  explicit MaskKeys(const DenseTensor& mask);

  std::int64_t count() const { return starts_.back(); }
  int ndim() const { return ndim_; }

  /// The positions of `size` items from `first` on, plus `offset`, on the mask's device.
  DenseTensor keys(std::int64_t first, std::int64_t size, std::int64_t offset = 0) const;

  /// Copies the mask if a write to `target` could change it.
  void detach_from(const DenseTensor& target);

 private:
  DenseTensor flat_;
  int ndim_;
  std::vector<std::int64_t> starts_;  // The items before each tile, and then all.
};

/// How many keys to make at once. A GPU needs more to be busy.
std::int64_t mask_batch_size(Device device);

/// rows = table[mask].
void get_masked(const DenseTensor& rows, const DenseTensor& table, const MaskKeys& mask);

/// table[mask] = rows, or += rows as add_rows() takes them. Their dims of size 1 broadcast. The
/// mask and the rows may share memory with the table.
void put_masked(const DenseTensor& table, MaskKeys mask, DenseTensor rows, bool accumulate);

}  // namespace stridemesh::detail
