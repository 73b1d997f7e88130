#include <stridemesh/dense/error.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/layout/index_set.h>

namespace stridemesh {

using detail::floor_div;
using detail::floor_mod;

void IndexSet::intersect(Range range) {
  bounds_ = {std::max(bounds_.begin, range.begin), std::min(bounds_.end, range.end)};
  if (bounds_.empty()) *this = {};
}

void IndexSet::intersect(const Window& window) {
  if (window.length <= 0) {
    *this = {};
  } else if (window.length < window.period && !bounds_.empty()) {
    const auto shorter = std::ranges::find_if(
        windows_, [&](const Window& other) { return other.period < window.period; });
    windows_.insert(shorter, window);
  }
}

std::int64_t IndexSet::running_count(std::size_t level, std::int64_t index) const {
  if (level == windows_.size()) return index;
  const Window& window = windows_[level];
  const std::int64_t periods = floor_div(index - window.start, window.period);
  const std::int64_t phase =
      std::min(index - window.start - periods * window.period, window.length);
  if (level + 1 == windows_.size()) return periods * window.length + phase;
  // The later windows repeat within this one's period, so every period counts alike.
  const std::int64_t before = running_count(level + 1, window.start);
  const std::int64_t per_period = running_count(level + 1, window.start + window.length) - before;
  return periods * per_period + running_count(level + 1, window.start + phase) - before;
}

IndexSet::Range IndexSet::next_run(std::int64_t from) const {
  Range run{std::max(from, bounds_.begin), bounds_.end};
  if (windows_.size() > 1 && count_below(run.begin) == size()) return {};
  for (std::size_t level = 0; level < windows_.size() && !run.empty();) {
    const Window& window = windows_[level];
    const std::int64_t phase = floor_mod(run.begin - window.start, window.period);
    if (phase < window.length) {
      run.end = std::min(run.end, run.begin + window.length - phase);
      ++level;
    } else {
      run = {run.begin + window.period - phase, bounds_.end};
      level = 0;
    }
  }
  return run.empty() ? Range{} : run;
}

std::string to_string(const IndexSet& set) {
  constexpr std::size_t kShown = 3;
  std::vector<std::string> runs;
  for (IndexSet::Range run = set.next_run(); !run.empty(); run = set.next_run(run.end)) {
    if (runs.size() == kShown) return detail::join(runs, ",") + ",...";
    runs.push_back(detail::concat(run.begin, ":", run.end));
  }
  return runs.empty() ? "0:0" : detail::join(runs, ",");
}

}  // namespace stridemesh
