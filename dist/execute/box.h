#pragma once

// A slab bound to memory, and copies of any range of its wire order.

#include <cstdint>

#include <boost/container/small_vector.hpp>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/plan/piece.h>
#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail {

/// Strided elements of a tensor, in wire order. It holds no address, so it follows a storage whose
/// memory has moved. The two sides of a slab give boxes with the same sizes.
class Box {
 public:
  /// A range of the wire order that is a box itself.
  struct Part {
    std::int64_t first;
    Dims shape;
  };

  Box() = default;
  /// `tensor` must outlive it. Only a box that `is_written` keeps the slab's repeated edges.
  Box(const DenseTensor& tensor, const Slab& slab, Side side, bool is_written);
  /// All of a tensor.
  explicit Box(const DenseTensor& tensor);
  /// A range of a contiguous tensor's elements.
  Box(const DenseTensor& tensor, Range elements);

  const DenseTensor& tensor() const { return *tensor_; }
  DType dtype() const { return tensor_->dtype(); }
  /// Elements on the wire.
  std::int64_t size() const { return size_; }
  /// How many bytes at a time are contiguous; 0 if elements repeat.
  std::int64_t row_bytes() const { return row_ * element_size(dtype()); }
  bool is_contiguous() const { return row_ == size_; }
  bool has_sizes_of(const Box& other) const;

  /// The address of the element at `position`.
  std::byte* data(std::int64_t position = 0) const;
  /// The most elements up to `count` that one step of an edge spans.
  std::int64_t largest_step(std::int64_t count) const;
  /// `count`, rounded down to such steps.
  std::int64_t whole_steps(std::int64_t count) const { return count - count % largest_step(count); }

  /// The largest part at the start of `range`.
  Part first_part(Range range) const;
  template <class Visit>
  void for_each_part(Range range, const Visit& visit) const {
    while (!range.empty()) {
      const Part part = first_part(range);
      visit(part);
      range.begin += part.shape.product();
    }
  }
  /// Repeated edges come first, so that the values on the wire broadcast to it.
  DenseTensor view(const Part& part) const;
  /// The stride in bytes of the edge that is `k` from the innermost.
  std::int64_t stride(std::size_t k) const {
    return edges_[edges_.size() - 1 - k].stride * element_size(dtype());
  }

 private:
  struct Edge {
    std::int64_t size;
    std::int64_t stride;
  };

  void finish();
  std::int64_t offset_of(std::int64_t position) const;

  const DenseTensor* tensor_ = nullptr;
  std::int64_t offset_ = 0;  // From the tensor's own.
  std::int64_t size_ = 0;
  std::int64_t row_ = 0;
  std::size_t repeats_ = 0;  // The first edges, which are not on the wire.
  boost::container::small_vector<Edge, 2> edges_;
};

/// Where elements are read or written: a box, or a buffer that has them packed in wire order.
class Place {
 public:
  Place(const Box& box) : box_(&box), dtype_(box.dtype()) {}
  /// The element at wire position `first` is `offset` bytes into `memory`.
  Place(const Storage& memory, std::int64_t offset, DType dtype, std::int64_t first)
      : memory_(&memory), offset_(offset - first * element_size(dtype)), dtype_(dtype) {}

  /// Null for a buffer.
  const Box* box() const { return box_; }
  DType dtype() const { return dtype_; }
  Device device() const { return box_ != nullptr ? box_->tensor().device() : memory_->device(); }
  std::byte* data(std::int64_t position) const;
  DenseTensor view(const Box::Part& part) const;

 private:
  const Box* box_ = nullptr;
  const Storage* memory_ = nullptr;
  std::int64_t offset_ = 0;
  DType dtype_;
};

// Of `to` and `from` at least one is a box, and they share no element.

/// Whether copy_range() just copies rows of host memory, which is quick for small ranges too.
bool copies_rows(const Place& to, const Place& from);
/// The loops of such a copy.
LoopPlan loops_of(const Place& to, const Place& from, const Box::Part& part);

/// Copies, with a cast and on any devices. With `streams`, rows bypass the cache until
/// cpu::end_streaming().
void copy_range(const Place& to, const Place& from, Range range, bool streams = false);
void add_range(const Box& to, const Place& from, Range range);

}  // namespace stridemesh::detail
