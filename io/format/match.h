#pragma once

// Which stored tensor fills which target.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/checkpoint.h>

namespace stridemesh::detail {

/// A name that has targets. It is listed once for each of their dtypes.
struct Wanted {
  std::string_view name;
  DType dtype;
  Dims shape;
  /// A name that is equal for the targets that are one tensor in memory. Empty means `name`.
  std::string_view tied_to{};
  bool is_skipped = false;  ///< It counts as missing, and may do so in a strict load.
};

/// What a float8 tensor is multiplied by: one element of `tensor` for each `block` of its own.
struct StoredScale {
  std::size_t tensor;
  Dims block;
};

struct Match {
  struct Pair {
    std::size_t wanted;
    std::size_t tensor;
    std::optional<StoredScale> scale;
  };

  std::vector<Pair> pairs;  ///< In stored order. Tied targets of one stored tensor have one.
  /// Stored tensors whose targets are tied, so that they must be equal.
  std::vector<std::pair<std::size_t, std::size_t>> rivals;
  std::vector<std::string> missing;
  std::function<std::vector<std::string>()> unexpected;
};

/// Refuses a target of another shape, and a cast that would part a quantized weight from its scale.
Match match_targets(const Checkpoint& checkpoint, std::span<const Wanted> wanted, bool strict);

/// The name under which the PerRank entry `name` of `rank` is stored.
inline std::string name_on_rank(std::string_view name, int rank) {
  return concat(name, "@rank", rank);
}
bool is_per_rank_name(std::string_view name);
/// The value that says how many ranks saved PerRank entries.
inline const std::string kRankCountName = "@ranks";

}  // namespace stridemesh::detail
