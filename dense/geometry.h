#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <stridemesh/dense/dims.h>

namespace stridemesh {

/// The order in which a tensor's dims lie in fresh memory. The shape is (N, C, ...) under both,
/// as in PyTorch: `nchw` is row-major, and `nhwc` stores dim 1 innermost. Below 3 dims they agree.
enum class MemoryLayout : std::uint8_t { nchw, nhwc };

/// "nchw" or "nhwc".
std::string to_string(MemoryLayout layout);

namespace detail {

/// The dims from outermost to innermost in memory.
Dims memory_order(int ndim, MemoryLayout layout);

/// Where a tensor's elements lie, counted in elements: offset + sum(index[d] * strides[d]).
struct Geometry {
  Dims shape;
  Dims strides;
  std::int64_t offset = 0;
  MemoryLayout layout = MemoryLayout::nchw;

  static Geometry dense(const Dims& shape, MemoryLayout layout = MemoryLayout::nchw);

  int ndim() const { return shape.ndim(); }
  std::int64_t numel() const { return shape.product(); }

  /// Whether the elements fill one block in the given order. Dims of size 1 decide nothing.
  bool is_contiguous(MemoryLayout order = MemoryLayout::nchw) const;

  /// Whether two indices reach one element. Exact.
  bool overlaps_itself() const;

  /// The half-open range of positions that the elements lie in; empty if there are none.
  struct Reach {
    std::int64_t begin;
    std::int64_t end;
  };
  Reach reach(std::string_view op) const;

  friend bool operator==(const Geometry&, const Geometry&) = default;
};

/// The dims longer than 1, from the smallest absolute stride to the largest.
Dims dims_by_stride(const Geometry& geometry);

}  // namespace detail
}  // namespace stridemesh
