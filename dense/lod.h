#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stridemesh {

/// Nested sequences over dim 0 of a tensor, as offsets, outermost level first. A level's offsets
/// count sequences of the next level, and the last level's count rows: {{0, 2, 3}, {0, 2, 2, 5}} is
/// two documents, of two sentences and of one, and three sentences of 2, 0 and 3 rows.
class LoD {
 public:
  /// A list of offsets or of lengths for each level.
  using Levels = std::vector<std::vector<std::int64_t>>;

  /// from_offsets() takes where each sequence begins and the last one ends, and from_lengths()
  /// takes how long each is.
  /// @throws ValueError if a level does not start at 0, falls, or does not cover the next level.
  ///
  /// @code
  /// const sm::LoD lod = sm::LoD::from_lengths({{2, 1}, {2, 0, 3}});
  /// assert(lod.sequences() == 2 && lod.rows() == 5);
  /// @endcode
  static LoD from_offsets(Levels offsets);
  static LoD from_lengths(const Levels& lengths);

  /// The levels as offsets(), and as lengths().
  const Levels& offsets() const { return offsets_; }
  Levels lengths() const;

  /// sequences() counts those of the outermost level, and rows() the rows of the tensor.
  std::int64_t sequences() const { return std::ssize(offsets_.front()) - 1; }
  std::int64_t rows() const { return offsets_.back().back(); }

  /// The outermost sequences [begin, end), counted from their own start.
  LoD slice(std::int64_t begin, std::int64_t end) const;

  /// Consecutive groups of whole outermost sequences. Each group ends at the boundary that is
  /// nearest to an even share of the rows.
  std::vector<LoD> split(int parts) const;

  friend bool operator==(const LoD&, const LoD&) = default;

 private:
  explicit LoD(Levels offsets) : offsets_(std::move(offsets)) {}

  Levels offsets_;
};

/// The offsets, such as "LoD([0,2,3], [0,2,2,5])".
std::string to_string(const LoD& lod);

}  // namespace stridemesh
