#include <algorithm>
#include <array>

#include <stridemesh/io/format/scales.h>

namespace stridemesh::detail {
namespace {

constexpr std::array<std::string_view, 3> kScaleWords{"scale", "scales", "qscale"};
constexpr std::array<std::string_view, 6> kWeightWords{"weight", "qweight", "data",
                                                       "qdata",  "inv",     "inverse"};

struct ParsedName {
  /// The words that a weight's name shares with its scale's. That of `input_scale` has one more.
  std::string owner;
  bool is_scale = false;
};

ParsedName parse_name(std::string_view name) {
  ParsedName parsed;
  while (!name.empty()) {
    const std::string_view word = name.substr(0, name.find_first_of("._"));
    name.remove_prefix(std::min(word.size() + 1, name.size()));
    if (std::ranges::count(kScaleWords, word) > 0) {
      parsed.is_scale = true;
    } else if (!word.empty() && std::ranges::count(kWeightWords, word) == 0) {
      parsed.owner.append(word).append(".");
    }
  }
  return parsed;
}

}  // namespace

std::vector<std::string> Scales::needed_by(const TensorInfo& tensor, DType dtype) {
  const bool is_quantized = element_size(tensor.dtype) == 1 && tensor.dtype != DType::bool_;
  if (!is_quantized || dtype == tensor.dtype || !(is_floating_point(dtype) || is_complex(dtype))) {
    return {};
  }
  if (!by_owner_) {
    by_owner_.emplace();
    for (const TensorInfo& other : tensors_) {
      ParsedName parsed = parse_name(other.name);
      if (parsed.is_scale) by_owner_->emplace(std::move(parsed.owner), other.name);
    }
  }
  std::vector<std::string> names;
  const auto [first, last] = by_owner_->equal_range(parse_name(tensor.name).owner);
  for (auto entry = first; entry != last; ++entry) {
    if (entry->second != tensor.name) names.push_back(entry->second);
  }
  return names;
}

}  // namespace stridemesh::detail
