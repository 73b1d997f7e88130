#pragma once

// From indices and masks to the keys of kernels/index_ops.h.

#include <span>

#include <stridemesh/transform/indexing/selection.h>

namespace stridemesh {

/// The indices of the elements that are not 0, in row-major order: int64 of shape (count,
/// x.ndim()). It waits for the device.
DenseTensor nonzero(const DenseTensor& x);

/// While it lives, this thread's indexing ops do not wait to learn whether their indices are in
/// range. One that is not reads zeros and writes nothing. All ranks of a mesh must choose alike.
class [[nodiscard]] UncheckedIndices {
 public:
  /// Turns the check off. The destructor brings the previous setting back.
  UncheckedIndices();
  UncheckedIndices(const UncheckedIndices&) = delete;
  UncheckedIndices& operator=(const UncheckedIndices&) = delete;
  ~UncheckedIndices();

 private:
  bool was_checking_;
};

namespace detail {

bool checks_indices();

/// Runs a kernel that writes the list of int64 that is its first tensor, unless that is empty.
void run_key_kernel(std::string_view op, std::initializer_list<DenseTensor> tensors,
                    std::initializer_list<Scalar> attributes = {});

/// One key for each of `items`, into the first dims of a table of `shape`. They are made on the
/// host if all the ids are there. With `check`, an id out of range throws IndexError.
DenseTensor make_keys(std::string_view op, std::span<const Ids<DenseTensor>> ids, const Dims& items,
                      const Dims& shape, bool check);

/// A list on `device`, and back.
DenseTensor to_list(std::span<const std::int64_t> values, Device device);
std::vector<std::int64_t> from_list(const DenseTensor& list);

}  // namespace detail
}  // namespace stridemesh
