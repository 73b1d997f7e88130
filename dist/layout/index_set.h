#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dist/layout/process_mesh.h>
#include <stridemesh/dist/layout/shard_bounds.h>

namespace stridemesh {
namespace detail {
struct Split;
}

/// The indices of one dim that a rank holds. Its shard stores them in increasing order. Mostly
/// they are one interval; after dims were merged they repeat with a period.
class IndexSet {
 public:
  /// The indices from its member `begin` up to, but not including, its member `end`.
  using Range = detail::Range;

  /// No indices, or those of `range`.
  IndexSet() : bounds_() {}
  explicit IndexSet(Range range) : bounds_(range.empty() ? Range{} : range) {}

  /// size() counts the members, empty() says whether there are none, and contains() looks for one.
  std::int64_t size() const { return count_below(bounds_.end); }
  bool empty() const { return size() == 0; }
  bool contains(std::int64_t index) const { return count_below(index + 1) > count_below(index); }

  /// How many members are less than `index`: the place of `index` in the shard.
  std::int64_t count_below(std::int64_t index) const {
    index = std::clamp(index, bounds_.begin, bounds_.end);
    if (is_interval()) return index - bounds_.begin;
    return running_count(0, index) - running_count(0, bounds_.begin);
  }

  /// The first run of consecutive members at or after `from`; empty if there is none.
  Range next_run(std::int64_t from = 0) const;

  /// Drops the members outside `range`.
  void intersect(Range range);

  /// An interval that holds every member.
  Range bounds() const { return bounds_; }
  /// Whether every index within bounds() is a member.
  bool is_interval() const { return windows_.empty(); }
  /// Within its bounds the set repeats after this many indices; 1 for an interval.
  std::int64_t period() const { return is_interval() ? 1 : windows_.front().period; }

 private:
  friend struct detail::Split;

  /// The indices i with (i - start) mod period < length.
  struct Window {
    std::int64_t period;
    std::int64_t start;
    std::int64_t length;
  };

  void intersect(const Window& window);
  /// Grows by 1 at each index that passes the windows from `level` on.
  std::int64_t running_count(std::size_t level, std::int64_t index) const;

  Range bounds_;
  // Longest period first. Each period divides those before it.
  boost::container::static_vector<Window, kMaxMeshAxes> windows_;
};

/// Runs in Python's spelling, such as "0:3" or "0:2,4:6,8:10,...".
std::string to_string(const IndexSet& set);

}  // namespace stridemesh
