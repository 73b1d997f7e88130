#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/io/format/checkpoint.h>

namespace stridemesh::detail {

/// Multiplies the elements of a stored float8 tensor by their scales, in float32.
class Dequantizer {
 public:
  /// `scales` is host memory, with one element for each `block` of the weight.
  Dequantizer(const TensorInfo& weight, const DenseTensor& scales, const Dims& block);

  /// `stored` are the elements of `box` from number `first` on, in the file's order.
  void apply(const StoredBox& box, std::int64_t first, std::span<const std::byte> stored,
             float* out) const;

 private:
  std::vector<float> values_;  // Of each byte.
  std::vector<float> scales_;
  Dims block_;
  Dims strides_;  // Of the scales.
};

}  // namespace stridemesh::detail
