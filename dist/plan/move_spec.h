#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dense/dtype.h>
#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

/// Sliding windows along one dim, as in unfold.
struct Windows {
  int dim;
  std::int64_t size;
  std::int64_t step;

  friend bool operator==(const Windows&, const Windows&) = default;
};

/// The indices that one rank holds or wants, dim by dim.
using Region = boost::container::static_vector<IndexSet, kMaxDims>;

/// Which elements each rank holds, or wants. A block is a set of elements that some ranks have in
/// common; it is named by the mesh position whose coordinates are 0 outside the Splits.
struct Holdings {
  Distribution layout;
  /// If set, `layout` shares out windows and a rank has all they cover, so blocks may overlap.
  std::optional<Windows> windows = std::nullopt;

  IndexSet indices(int position, int dim) const;
  Region region(int position) const;

  /// One choice of parts on a dim: what it adds to a block's name, and how many indices it shares.
  struct Overlap {
    int offset;
    std::int64_t count;
  };
  /// The choices of parts on `dim` that meet `set`. It walks only the shard boundaries inside
  /// `set`.
  std::vector<Overlap> overlaps(int dim, const IndexSet& set) const;

  /// What the Splits that are held by one rank add to every block's name.
  int held_by_one_offset() const;
  /// No block has more elements.
  std::int64_t largest_block() const;
};

/// All that decides which elements go from which rank to which. Strides and dtypes do not.
struct MoveSpec {
  Holdings source;
  Holdings target;
  /// Dims along which the source repeats one value, which then travels once.
  std::bitset<kMaxDims> repeated{};
  /// Partial values may stay unreduced on axes that are Partial on both sides. A cast rules that
  /// out.
  bool may_stay_partial = true;

  /// Overlapping source blocks are added to the target, which already holds the rank's own block.
  bool accumulates() const { return source.windows.has_value(); }
};

/// The steps of a move, in order.
enum class Phase : std::uint8_t {
  reduce,   ///< Partial values go to the one rank that reduces them.
  direct,   ///< Values go from a rank that has them to one that lacks them.
  forward,  ///< Values that crossed between hosts go on to the other ranks of their new host.
};
inline constexpr std::array kPhases{Phase::reduce, Phase::direct, Phase::forward};

/// Whether a phase sends from the target, where an earlier phase has put the values.
constexpr bool sends_from_target(Phase phase, bool reduces) {
  return phase == Phase::forward || (phase == Phase::direct && reduces);
}

/// What travels in a phase. A cast happens on the side that leaves fewer bytes to send.
constexpr DType wire_dtype(Phase phase, bool reduces, DType source, DType target) {
  if (phase == Phase::reduce) return source;
  const bool narrows = element_size(target) < element_size(source);
  return narrows || sends_from_target(phase, reduces) ? target : source;
}

}  // namespace stridemesh::detail
