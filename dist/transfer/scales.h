#pragma once

// A quantized weight is not its value until its scale is applied, so a copy of named tensors must
// keep the two together. No format says which scale is whose, so this goes by their names: those of
// `up.weight` are `up.weight_scale_inv`, `up.scale`, `up.scale_weight` and the like.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <stridemesh/dense/dtype.h>

namespace stridemesh::detail {

/// Whether a load into wider floats applies the scales of such a weight.
inline bool is_dequantizable(DType dtype) {
  return dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2;
}

bool is_scale_name(std::string_view name);
/// What the name of a weight and those of its scales have in common.
std::string scale_owner(std::string_view name);

/// A name on either side of a copy. One with several dtypes on a side is listed for each pair.
struct NamedCopy {
  std::string_view name;
  std::int64_t elements;
  std::optional<DType> source;
  std::optional<DType> target;
};

/// Refuses a cast that does not exist, a weight that would lose its scale or get a stale one, and
/// float weights for an integer target. With `reads_parts` the sources are a file, whose weights
/// may be read in their own dtype now, and their scales later.
void check_scales(std::string_view op, std::span<const NamedCopy> copies, bool reads_parts);

}  // namespace stridemesh::detail
