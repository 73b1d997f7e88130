#include <algorithm>
#include <numeric>

#include <stridemesh/kernels/cpu/shuffle.h>
#include <stridemesh/kernels/cpu/simd.h>

namespace stridemesh::detail::cpu {
namespace {

/// A longer period would have too few repeats in a burst.
constexpr std::int64_t kLongestPeriod = 1024;
/// A smaller copy does not pay for the tables.
constexpr std::int64_t kShortestShuffled = 2048;
/// Each vector of the period makes a pass over a burst, which must stay in the first-level cache.
/// Between prefetches it is shorter.
constexpr std::int64_t kLongBurst = 16 << 10;
constexpr std::int64_t kShortBurst = 3 << 10;

/// All that a shuffle's tables depend on.
struct Period {
  ShuffleWidths widths{};
  std::int64_t element_bytes = 0;
  /// The size and the input's stride of each loop, the last of which is cut to the period.
  boost::container::static_vector<std::pair<std::int64_t, std::int64_t>, kMaxDims + 2> loops;

  bool operator==(const Period&) const = default;
};

/// As many units as fill whole vectors, so that aligned stores stay aligned.
std::int64_t units_in_period(std::int64_t unit, std::int64_t available, std::int64_t vector) {
  return std::min({vector / std::gcd(unit, vector), available, kLongestPeriod / unit});
}

Period period_of(const LoopPlan& plan, ShuffleWidths widths) {
  Period period{widths, plan.element_bytes[0], {}};
  std::int64_t unit = plan.element_bytes[0];
  for (std::size_t d = 0;; ++d) {
    const Loop loop = loop_or_unit(plan, d);
    const bool continues = loop.strides[0] == unit;
    if (!continues || unit * loop.size > kLongestPeriod) {
      period.loops.emplace_back(continues ? units_in_period(unit, loop.size, widths.vector) : 1,
                                loop.strides[1]);
      return period;
    }
    period.loops.emplace_back(loop.size, loop.strides[1]);
    unit *= loop.size;
  }
}

using Sources = boost::container::static_vector<std::int64_t, kLongestPeriod>;

/// Where each byte of the period's output comes from.
Sources sources_of(const Period& period) {
  Sources sources(period.element_bytes);
  std::iota(sources.begin(), sources.end(), 0);
  for (const auto& [size, stride] : period.loops) {
    const std::int64_t count = std::ssize(sources);
    sources.resize(count * size, boost::container::default_init);
    for (std::int64_t i = count; i < count * size; ++i) sources[i] = sources[i - count] + stride;
  }
  return sources;
}

/// Adds the fewest windows that hold the `wanted` bytes and end by `end`. Returns how many.
int add_windows(Shuffle& shuffle, std::span<const std::int64_t> wanted, int width,
                std::int64_t end) {
  int count = 0;
  for (std::int64_t covered = INT64_MIN; count <= kMaxWindows; ++count) {
    std::int64_t next = end;
    for (const std::int64_t at : wanted) next = std::min(next, at < covered ? end : at);
    if (next == end) break;
    covered = next + width;
    Shuffle::Window& window = shuffle.windows.emplace_back();
    window.offset = std::min(covered, end) - width;
    std::ranges::transform(wanted, window.indices.begin(), [&](std::int64_t at) {
      return at >= next && at < covered ? static_cast<std::uint8_t>(at - window.offset)
                                        : kSkippedByte;
    });
  }
  return count;
}

/// Has no vectors if the period is too short, or too scattered.
Shuffle tabulate(const Period& period) {
  const auto [vector, window] = period.widths;
  const Sources sources = sources_of(period);
  const auto [lowest, highest] = std::ranges::minmax(sources);
  Shuffle shuffle{period.loops.size() - 1, period.loops.back().first, std::ssize(sources), {}, {}};
  if (shuffle.bytes < vector || highest + 1 - lowest < window) return {};
  for (std::int64_t done = 0; done < shuffle.bytes; done += vector) {
    const std::int64_t at = std::min(done, shuffle.bytes - vector);
    const int count = add_windows(shuffle, std::span(&sources[at], vector), window, highest + 1);
    if (count > kMaxWindows) return {};
    shuffle.vectors.push_back({at, count});
  }
  return shuffle;
}

/// Null if there is none. It stays valid until this thread's next call.
const Shuffle* find_shuffle(const LoopPlan& plan, ShuffleWidths widths) {
  // Tables cost as much as a tile's copy. A job has few periods: its operands' and its edges'.
  struct Recent {
    std::array<Period, 8> periods;
    std::array<Shuffle, 8> shuffles;
    std::size_t oldest = 0;
  };
  thread_local Recent recent;
  const Period period = period_of(plan, widths);
  std::size_t slot = std::ranges::find(recent.periods, period) - recent.periods.begin();
  if (slot == recent.periods.size()) {
    slot = recent.oldest++ % recent.periods.size();
    recent.shuffles[slot] = tabulate(period);
    recent.periods[slot] = period;
  }
  const Shuffle& shuffle = recent.shuffles[slot];
  return shuffle.vectors.empty() ? nullptr : &shuffle;
}

}  // namespace

bool try_shuffle(const LoopPlan& plan, std::int64_t bytes_a_window, Lookahead& ahead) {
  const SimdRoutines& routines = simd();
  if (bytes_a_window > routines.shuffle_widths.vector ||
      plan.count() * plan.element_bytes[0] < kShortestShuffled) {
    return false;
  }
  const Shuffle* const tables = find_shuffle(plan, routines.shuffle_widths);
  if (tables == nullptr || std::ssize(tables->windows) * bytes_a_window > tables->bytes) {
    return false;
  }
  const Loop loop = loop_or_unit(plan, tables->loop);
  const std::int64_t steps = tables->steps;
  const std::int64_t periods = loop.size / steps;
  const std::int64_t burst =
      std::max<std::int64_t>((ahead.is_active() ? kShortBurst : kLongBurst) / tables->bytes, 1);
  for_each_position(plan, tables->loop + 1, [&](const Pointers& at) {
    const auto run = [&](std::int64_t first, std::int64_t count) {
      ahead.advance(count * tables->bytes);
      routines.shuffle(at[0] + first * loop.strides[0], at[1] + first * loop.strides[1], *tables,
                       {count, {steps * loop.strides[0], steps * loop.strides[1]}});
    };
    for (std::int64_t done = 0; done < periods; done += burst) {
      run(done * steps, std::min(burst, periods - done));
    }
    if (periods * steps < loop.size) run(loop.size - steps, 1);
  });
  return true;
}

}  // namespace stridemesh::detail::cpu
