#include <algorithm>
#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dist/transfer/scales.h>

namespace stridemesh::detail {
namespace {

constexpr auto kScaleWords = std::to_array<std::string_view>({"scale", "scales", "qscale"});
constexpr auto kWeightWords = std::to_array<std::string_view>(
    {"weight", "qweight", "data", "qdata", "packed", "blocks", "inv", "inverse"});
/// Floats whose names end like this hold integers.
constexpr auto kIntegerWords =
    std::to_array<std::string_view>({"mask", "masks", "ids", "count", "counts", "step", "steps"});

struct ParsedName {
  /// The words that a weight's name shares with its scale's. That of `input_scale` has one more.
  std::string owner;
  bool is_scale = false;
  bool holds_integers = false;
};

ParsedName parse_name(std::string_view name) {
  ParsedName parsed;
  while (!name.empty()) {
    const std::string_view word = name.substr(0, name.find_first_of("._"));
    name.remove_prefix(std::min(word.size() + 1, name.size()));
    parsed.holds_integers = std::ranges::count(kIntegerWords, word) > 0;
    if (std::ranges::count(kScaleWords, word) > 0) {
      parsed.is_scale = true;
    } else if (!word.empty() && std::ranges::count(kWeightWords, word) == 0) {
      parsed.owner.append(word).append(".");
    }
  }
  return parsed;
}

bool may_be_quantized(DType dtype) { return element_size(dtype) == 1 && dtype != DType::bool_; }

/// One scale of a weight for each thing that a copy can do with it, or null.
struct ScalesOfWeight {
  const NamedCopy* copied = nullptr;
  const NamedCopy* dropped = nullptr;
  const NamedCopy* stale = nullptr;
};

class ScaleFinder {
 public:
  explicit ScaleFinder(std::span<const NamedCopy> copies) {
    for (const NamedCopy& copy : copies) {
      ParsedName parsed = parse_name(copy.name);
      if (parsed.is_scale) by_owner_[std::move(parsed.owner)].push_back(&copy);
    }
  }

  ScalesOfWeight find(const std::string& owner) const {
    ScalesOfWeight scales;
    const auto found = by_owner_.find(owner);
    if (found == by_owner_.end()) return scales;
    for (const NamedCopy* scale : found->second) {
      (!scale->target ? scales.dropped : scale->source ? scales.copied : scales.stale) = scale;
    }
    return scales;
  }

 private:
  std::unordered_map<std::string, std::vector<const NamedCopy*>> by_owner_;
};

}  // namespace

bool is_scale_name(std::string_view name) {
  return name.find("scale") != std::string_view::npos && parse_name(name).is_scale;
}

std::string scale_owner(std::string_view name) { return parse_name(name).owner; }

void check_scales(std::string_view op, std::span<const NamedCopy> copies, bool reads_parts) {
  std::optional<ScaleFinder> finder;  // Most copies need none.
  for (const NamedCopy& copy : copies) {
    if (!copy.source || !copy.target) continue;
    const DType from = *copy.source;
    const DType to = *copy.target;
    const auto label = [&] { return copy.name.empty() ? "the array" : in_quotes(copy.name); };
    if (from != to && (is_opaque(from) || is_opaque(to))) {
      check_cast(concat(op, ", ", label()), from, to);
    }
    const bool truncates = is_floating_point(from) && is_integer(to);
    // An array with no name is a single tensor, whose cast is a plain one.
    if (copy.name.empty() || !(truncates || may_be_quantized(from) || may_be_quantized(to))) {
      continue;
    }
    const ParsedName parsed = parse_name(copy.name);
    if (!finder) finder.emplace(copies);
    const ScalesOfWeight scales = parsed.is_scale ? ScalesOfWeight() : finder->find(parsed.owner);

    const bool may_be_apart = reads_parts && from == to && scales.stale == nullptr;
    if (may_be_quantized(from) && scales.dropped != nullptr && !may_be_apart) {
      fail<ValueError>(op, label(), " is ", from, " with its scale in ",
                       in_quotes(scales.dropped->name), ", so a copy to ", to,
                       " alone gives wrong values; add the scale to the targets, and apply it");
    }
    if (scales.copied != nullptr) continue;
    if (may_be_quantized(to) && from != to && scales.stale != nullptr) {
      fail<ValueError>(op, "the target ", label(), " is ", to, " with its scale in ",
                       in_quotes(scales.stale->name), ", which nothing writes, so a cast from ",
                       from, " gives wrong values; quantize() the source");
    }
    if (truncates && copy.elements > 1 && !parsed.holds_integers) {
      fail<ValueError>(op, label(), " is ", from, ", but its target is ", to,
                       " and gets no scale, so it would be truncated; quantize the source, or cast "
                       "it with to() if that is meant");
    }
  }
}

}  // namespace stridemesh::detail
