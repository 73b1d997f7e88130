// See Note [Sharing a host] in shared_host.h.

#include <algorithm>
#include <bit>
#include <chrono>
#include <new>
#include <thread>
#include <utility>

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/shared_host.h>

namespace stridemesh::detail {
namespace {

/// A wait spins, unless the host has more ranks than cores. Then it offers its core to others,
/// and then it sleeps.
constexpr Seconds kSpinningTime{50e-6};
constexpr Seconds kYieldTime{500e-6};
/// In a long copy on a crowded host, the peer may be queued for another core, which a yield does
/// not help. The scheduler also tends to wake a sleeper beside its waker.
constexpr Seconds kCrowdedYieldTime{30e-6};
constexpr int kPollsPerClockReading = 32;

struct SegmentPlan {
  std::int64_t ring_bytes;
  std::int64_t note_bytes;
  std::int64_t pairs_at;
  std::int64_t rings_at;
  std::int64_t total;

  SegmentPlan(std::int64_t ranks, SharedHost::Ranks kind) {
    constexpr std::int64_t kPage = 4096;
    // Threads pass only addresses. Among many processes, a rank's rings together stay near 4 MiB.
    const bool holds_data = kind == SharedHost::Ranks::processes;
    const auto share = static_cast<std::int64_t>(std::bit_floor((std::size_t{4} << 20) / ranks));
    ring_bytes = holds_data ? std::clamp<std::int64_t>(share, 32 << 10, 1 << 20) : 4 * kPage;
    note_bytes = holds_data ? 32 << 10 : 0;
    pairs_at = ranks * std::int64_t{sizeof(SharedHost::RankState)};
    rings_at = (pairs_at + ranks * ranks * std::int64_t{sizeof(SharedHost::Pair)} + kPage) & -kPage;
    total = rings_at + ranks * ranks * (ring_bytes + note_bytes);
  }
};

void futex(std::atomic<std::uint32_t>& word, int operation, const timespec* limit = nullptr) {
  syscall(SYS_futex, &word, operation, 1, limit, nullptr, 0);
}

}  // namespace

std::int64_t SharedHost::segment_bytes(int ranks, Ranks kind) {
  return SegmentPlan(ranks, kind).total;
}

SharedHost::SharedHost(Storage segment, Ranks kind, std::span<const int> ranks, int rank,
                       WhyGone why_gone)
    : segment_(std::move(segment)),
      kind_(kind),
      places_(ranks.back() + 1, -1),
      why_gone_(std::move(why_gone)),
      is_crowded_(ranks.size() > std::thread::hardware_concurrency()) {
  const std::int64_t count = std::ssize(ranks);
  const SegmentPlan plan(count, kind);
  const std::int64_t own = std::ranges::find(ranks, rank) - ranks.begin();
  auto* const states = reinterpret_cast<RankState*>(segment_.data());
  own_ = &states[own];
  const auto connect = [&](std::int64_t pair, bool writes, RingEnd& data, RingEnd& notes) {
    Pair* const shared = reinterpret_cast<Pair*>(segment_.data() + plan.pairs_at) + pair;
    const std::int64_t bytes = plan.ring_bytes + plan.note_bytes;
    const std::span memory(segment_.data() + plan.rings_at + pair * bytes, bytes);
    data = {memory.first(plan.ring_bytes), shared->data, writes};
    notes = {memory.subspan(plan.ring_bytes), shared->notes, writes};
    return shared;
  };
  for (std::int64_t place = 0; place < count; ++place) {
    if (place == own) continue;
    places_[ranks[place]] = static_cast<int>(peers_.size());
    Peer& peer = peers_.emplace_back(Peer{.rank = ranks[place], .state = &states[place]});
    peer.to = connect(own * count + place, true, peer.out, peer.notes_out);
    peer.from = connect(place * count + own, false, peer.in, peer.notes_in);
  }
}

bool SharedHost::publish(const Peer& peer, RingEnd& ring) {
  if (!ring.publish()) return false;
  std::atomic<std::uint32_t>& is_asleep = peer.state->is_asleep;
  if (is_asleep != 0 && is_asleep.exchange(0) != 0) futex(is_asleep, FUTEX_WAKE);
  return true;
}

bool SharedHost::publish_and_probe(Peer& peer) {
  constexpr int kTurnsPerProbe = 8;
  constexpr std::chrono::nanoseconds kLongestNearTrip{130};
  if (peer.probe_turn++ % kTurnsPerProbe != 0 || peer.state->is_asleep != 0) {
    return publish(peer, peer.out);
  }
  const auto start = std::chrono::steady_clock::now();
  const bool is_news = publish(peer, peer.out);
  const bool is_slow = std::chrono::steady_clock::now() - start > kLongestNearTrip;
  peer.slow_probes = static_cast<std::uint8_t>(peer.slow_probes << 1 | (is_slow ? 1 : 0));
  return is_news;
}

Progress SharedHost::wait(std::string_view op, PolledRequest& request, Seconds limit) {
  using Clock = std::chrono::steady_clock;
  std::optional<Clock::time_point> begin;  // A short wait never reads the clock.
  std::optional<Clock::time_point> last_progress;
  const bool takes_turns = is_crowded_ && request.is_long();
  const Seconds spin_time = is_crowded_ ? Seconds() : kSpinningTime;
  const Seconds yield_time = takes_turns ? kCrowdedYieldTime : kYieldTime;
  for (int polls = 1;; ++polls) {
    Progress progress = request.poll();
    if (progress == Progress::done) return progress;
    if (progress == Progress::none && !takes_turns && polls % kPollsPerClockReading != 0) continue;
    const Clock::time_point now = Clock::now();
    if (!begin) begin = now;
    const Seconds left = limit - (now - *begin);
    const Seconds idle = now - last_progress.value_or(*begin);
    if (progress == Progress::none && left.count() > 0 && idle >= spin_time) {
      const bool sleeps = idle >= yield_time && request.may_sleep();
      sleeps ? sleep(request, left, progress) : std::this_thread::yield();
    }
    if (progress == Progress::done) return progress;
    if (progress == Progress::some) last_progress = now;
    if (left.count() <= 0) break;
  }
  if (last_progress) return Progress::some;
  for (const int rank : request.missing()) {
    const std::optional<std::string> cause = peer(rank) != nullptr ? why_gone_(rank) : std::nullopt;
    if (!cause) continue;
    // It may have done its part just before it left.
    if (const Progress last = request.poll(); last != Progress::none) return last;
    fail<CommError>(op, *cause);
  }
  return Progress::none;
}

void SharedHost::sleep(PolledRequest& request, Seconds limit, Progress& progress) {
  own_->is_asleep = 1;
  progress = request.poll();
  const timespec most{0, static_cast<std::int64_t>(std::min(limit, kWaitSlice).count() * 1e9)};
  if (progress == Progress::none) futex(own_->is_asleep, FUTEX_WAIT, &most);
  own_->is_asleep = 0;
}

// A process that reads freed memory comes to no harm, and checks the flag afterwards. A thread
// sets is_fetching and then checks the flag, so one of the two sees the other.
void SharedHost::withdraw() {
  own_->has_withdrawn = true;
  for (const Peer& peer : peers_) {
    while (has_threads() && peer.to->is_fetching) std::this_thread::yield();
  }
}

Storage map_segment(std::int64_t bytes, int descriptor) {
  const int flags = MAP_NORESERVE | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  return Storage::borrow(data, bytes, {}, {data, [bytes](void* start) { munmap(start, bytes); }});
}

}  // namespace stridemesh::detail
