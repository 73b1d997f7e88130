#pragma once

#include <map>
#include <span>
#include <string>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// Finds the scales of a quantized checkpoint's weights. The format has no word for them, so it
/// goes by their names: those of `up.weight` are `up.weight_scale_inv`, `up.scale`,
/// `up.scale_weight` and the like.
class Scales {
 public:
  explicit Scales(std::span<const TensorInfo> tensors) : tensors_(tensors) {}

  /// The names of the scales without which `tensor`, cast to `dtype`, has the wrong values.
  std::vector<std::string> needed_by(const TensorInfo& tensor, DType dtype);

 private:
  std::span<const TensorInfo> tensors_;
  std::optional<std::multimap<std::string, std::string>> by_owner_;  // Made at first use.
};

}  // namespace stridemesh::detail
