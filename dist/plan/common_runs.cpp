#include <algorithm>
#include <numeric>

#include <stridemesh/dist/plan/common_runs.h>

namespace stridemesh::detail {
namespace {

using Pair = std::array<std::int64_t, 2>;

Pair advanced(const Pair& from, const Pair& step, std::int64_t times) {
  return {from[0] + step[0] * times, from[1] + step[1] * times};
}

Range common_bounds(const IndexSet& a, const IndexSet& b) {
  return {std::max(a.bounds().begin, b.bounds().begin), std::min(a.bounds().end, b.bounds().end)};
}

Range first_common_run(const IndexSet& a, const IndexSet& b, Range within) {
  while (!within.empty()) {
    const Range own = a.next_run(within.begin);
    const Range other = own.empty() ? own : b.next_run(own.begin);
    if (other.empty() || other.begin >= within.end) break;
    if (other.begin < own.end) return {other.begin, std::min({own.end, other.end, within.end})};
    within.begin = other.begin;
  }
  return {};
}

/// The common runs in a range, one by one. Neighbours in both shards count as one.
std::vector<Runs> single_runs(const IndexSet& a, const IndexSet& b, Range within) {
  std::vector<Runs> result;
  for (Range run = first_common_run(a, b, within); !run.empty();
       run = first_common_run(a, b, {run.end, within.end})) {
    const Pair start{a.count_below(run.begin), b.count_below(run.begin)};
    if (!result.empty() && start == advanced(result.back().start, {1, 1}, result.back().length)) {
      result.back().length += run.size();
    } else {
      result.push_back({start, {}, run.size(), 1});
    }
  }
  return result;
}

/// Joins single runs of one length that are evenly spaced.
std::vector<Runs> joined(const std::vector<Runs>& singles) {
  std::vector<Runs> result;
  for (const Runs& run : singles) {
    if (!result.empty() && result.back().length == run.length) {
      Runs& last = result.back();
      if (last.count == 1) last.step = advanced(run.start, last.start, -1);
      if (run.start == advanced(last.start, last.step, last.count)) {
        ++last.count;
        continue;
      }
    }
    result.push_back(run);
  }
  return result;
}

/// One period's runs, `times` over and `shift` apart, in whichever order takes fewer Runs.
std::vector<Runs> repeated(std::vector<Runs> singles, const Pair& shift, std::int64_t times) {
  if (singles.size() == 1 && shift == Pair{singles[0].length, singles[0].length}) {
    singles[0].length *= times;
    return singles;
  }
  const std::vector<Runs> within_period = joined(singles);
  if (std::ssize(singles) <= times * std::ssize(within_period)) {
    for (Runs& run : singles) run = {run.start, shift, run.length, times};
    return singles;
  }
  std::vector<Runs> result;
  for (std::int64_t k = 0; k < times; ++k) {
    for (Runs runs : within_period) {
      runs.start = advanced(runs.start, shift, k);
      result.push_back(runs);
    }
  }
  return result;
}

}  // namespace

std::vector<Runs> common_runs(const IndexSet& a, const IndexSet& b, bool may_repeat) {
  const Range bounds = common_bounds(a, b);
  if (!may_repeat || bounds.empty()) return single_runs(a, b, bounds);
  const std::int64_t factor = a.period() / std::gcd(a.period(), b.period());
  if (factor > bounds.size() / 3 / b.period() || (a.is_interval() && b.is_interval())) {
    return joined(single_runs(a, b, bounds));
  }
  // Periods are counted from the end of a run, so that they split none in two.
  const std::int64_t period = factor * b.period();
  const Range head = first_common_run(a, b, {bounds.begin, bounds.begin + period});
  if (head.empty()) return {};
  const std::int64_t times = (bounds.end - head.end) / period;
  const Range first{head.end, head.end + period};
  const Pair shift{a.count_below(first.end) - a.count_below(first.begin),
                   b.count_below(first.end) - b.count_below(first.begin)};
  std::vector<Runs> result = single_runs(a, b, head);
  for (const std::vector<Runs>& more :
       {repeated(single_runs(a, b, first), shift, times),
        joined(single_runs(a, b, {first.begin + times * period, bounds.end}))}) {
    result.insert(result.end(), more.begin(), more.end());
  }
  return result;
}

std::int64_t count_common(const IndexSet& a, const IndexSet& b) {
  if (a.is_interval()) return b.count_below(a.bounds().end) - b.count_below(a.bounds().begin);
  if (b.is_interval()) return count_common(b, a);
  std::int64_t count = 0;
  for (const Runs& runs : common_runs(a, b, true)) count += runs.length * runs.count;
  return count;
}

}  // namespace stridemesh::detail
