#pragma once

// Finds where a tensor differs from what was expected, for the testing kit and `stridemesh verify`.
// Elements are read with plain loops, so that a faulty kernel cannot hide its own fault.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh::detail {

/// Elements on the host, in row-major order.
struct PlainArray {
  Dims shape;
  DType dtype = DType::float32;
  std::string bytes;

  static PlainArray of(const DenseTensor& x);
};

/// How far a number may lie from the `expected` one, which is at `position` in row-major order.
/// NaN then equals NaN, and -0 equals 0. Where the function is empty, the bits must be equal.
using Allowance = std::function<double(std::int64_t position, const Scalar& expected)>;

struct Difference {
  std::int64_t position;  ///< Of the first wrong element in row-major order, or -1 for metadata.
  std::string text;
};

using Finding = std::optional<Difference>;

/// Compares the elements of a whole tensor.
Finding compare_unsharded(const DenseTensor& x, const PlainArray& expected,
                          const Allowance& allowance);

/// Compares this rank's shard of x, which is not Partial, with its part of `expected`.
Finding compare_shard(const DistTensor& x, const PlainArray& expected, const Allowance& allowance);

/// Compares what gather(x) gives this rank. The ranks of x's mesh call it together.
Finding compare_gathered(const DistTensor& x, const PlainArray& expected,
                         const Allowance& allowance);

/// Compares this rank's shard with its first replica. The ranks of x's mesh call it together.
Finding compare_replicas(const DistTensor& x, const Allowance& allowance);

/// The finding with the lowest position among those of `ranks`, which all call it. If `ranks` is
/// empty, all ranks of the context do.
Finding first_among(const Context& context, const Finding& own, std::span<const int> ranks = {});

}  // namespace stridemesh::detail
