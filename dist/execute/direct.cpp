// See Note [Direct copies] in direct.h.

#include <algorithm>

#include <boost/container/small_vector.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/direct.h>
#include <stridemesh/dist/execute/fold.h>
#include <stridemesh/dist/execute/lane.h>
#include <stridemesh/kernels/cpu/rows.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail {
namespace {

/// Of one partial value. The terms and their total then stay in cache.
constexpr std::int64_t kFoldTurnBytes = 128 << 10;

/// Calls `visit` with each peer's flows.
template <class Visit>
void for_each_peer(std::span<const Flow> flows, const Visit& visit) {
  for (auto first = flows.begin(), last = first; first != flows.end(); first = last) {
    last = std::find_if(first, flows.end(), [&](const Flow& f) { return f.peer != first->peer; });
    visit(std::span(first, last));
  }
}

/// The copies empty the caches, so each small one would wait for its tensors and then their
/// storages.
void prefetch_boxes(std::span<const LocalCopy> coming) {
  if (coming.size() < 3) return;
  for (const auto side : {&LocalCopy::source, &LocalCopy::target}) {
    __builtin_prefetch((coming[1].*side).tensor().storage().block());
    const auto* const later = reinterpret_cast<const std::byte*>(&(coming[2].*side).tensor());
    for (std::size_t at = 0; at < sizeof(DenseTensor); at += cpu::kCacheLine) {
      __builtin_prefetch(later + at);
    }
  }
}

class Direct final : public StageRunner, PolledRequest {
 public:
  Direct(const Stage& stage, SharedHost* host, std::int64_t staging_limit)
      : stage_(stage),
        host_(host),
        scratch_bytes_(scratch_bytes(stage, std::min(staging_limit / 2, 4 * kFoldTurnBytes))) {
    std::int64_t sent = 0;
    for_each_peer(stage.sends, [&](std::span<const Flow> flows) {
      sent += sends_.emplace_back(*host, flows).bytes();
    });
    for_each_peer(stage.receives, [&](std::span<const Flow> flows) {
      received_ += receives_.emplace_back(*host, flows).bytes();
    });
    std::int64_t written = received_;
    for (const LocalCopy& copy : stage.copies) {
      written += copy.target.size() * element_size(copy.target.dtype());
    }
    streams_ = written >= cpu::thresholds().stream;
    is_long_ = std::max(sent, received_) >= cpu::thresholds().stream;
    if (!is_long_ || written > 0) return;
    for (SendLane& lane : sends_) lane.set_only_work(sent);
  }

  std::int64_t staging_bytes() const override { return scratch_bytes_; }

  void run(std::string_view op, const Wire* wire, const Storage& staging) override {
    op_ = op;
    staging_ = &staging;
    copies_ = folds_ = {};
    if (sends_.empty() && receives_.empty()) {
      while (copy_some()) {
      }
    } else {
      exchange(*wire);
    }
    if (streams_) cpu::end_streaming();
  }

 private:
  /// How far a list of boxes has got.
  struct Cursor {
    std::size_t at = 0;
    std::int64_t position = 0;

    void pass(std::int64_t elements, const Box& box) {
      position += elements;
      if (position == box.size()) *this = {at + 1, 0};
    }
  };

  void exchange(const Wire& wire) {
    if (is_long_) host_->own_state().bytes_to_receive.store(received_, std::memory_order_relaxed);
    for (SendLane& lane : sends_) {
      lane.rewind();
      wire.count_sent(lane.rank(), lane.bytes());
      trace_message("send", "to", lane.rank(), lane.bytes());
    }
    for (ReceiveLane& lane : receives_) {
      lane.rewind();
      wire.stats.bytes_received += lane.bytes();
      trace_message("receive", "from", lane.rank(), lane.bytes());
    }
    const TraceScope span(TraceKind::message, "wait");
    try {
      // Each call ends with some progress, so the timeout counts only time without any.
      for (wire.comm.finish(op_, *this); !is_done_; wire.comm.finish(op_, *this)) {
        wire.comm.check_interrupt(op_);
      }
    } catch (...) {
      for (const SharedHost::Peer& peer : host_->peers()) peer.from->is_fetching = false;
      host_->withdraw();
      throw;
    }
  }

  void wait() override {
    while (!wait_for(kWaitSlice)) {
    }
  }

  bool wait_for(Seconds limit) override {
    const Progress progress = host_->wait(op_, *this, limit);
    is_done_ = progress == Progress::done;
    return progress != Progress::none;
  }

  bool is_long() const override { return is_long_; }

  std::vector<int> missing() const override {
    std::vector<int> peers;
    const auto add = [&](const auto& lane) {
      if (!lane.is_done()) peers.push_back(lane.rank());
    };
    std::ranges::for_each(sends_, add);
    std::ranges::for_each(receives_, add);
    return peers;
  }

  Progress poll() override {
    bool moved = false;
    for (SendLane& lane : sends_) moved = lane.advance() || moved;
    moved = copy_some() || moved;
    if (stage_.folds.empty()) {
      for (ReceiveLane& lane : receives_) moved = lane.advance(op_, streams_) || moved;
    } else {
      moved = fold_some() || moved;
    }
    if (copies_.at == stage_.copies.size() && std::ranges::all_of(sends_, &SendLane::is_done) &&
        std::ranges::all_of(receives_, &ReceiveLane::is_done)) {
      return Progress::done;
    }
    return moved ? Progress::some : Progress::none;
  }

  bool copy_some() {
    if (copies_.at == stage_.copies.size()) return false;
    const LocalCopy& copy = stage_.copies[copies_.at];
    const bool has_rings = !sends_.empty() || !receives_.empty();
    const std::int64_t first = copies_.position;
    if (first == 0) prefetch_boxes(std::span(stage_.copies).subspan(copies_.at));
    const std::int64_t count =
        turn_size(copy.target, copy.source, copy.target.size() - first, has_rings);
    copy_range(copy.target, copy.source, {first, first + count}, streams_);
    copies_.pass(count, copy.target);
    return true;
  }

  /// Folds as many elements as all of their partial values have arrived.
  bool fold_some() {
    if (folds_.at == stage_.folds.size()) return false;
    const Fold& fold = stage_.folds[folds_.at];
    const std::int64_t first = folds_.position;
    std::int64_t count =
        std::min(fold.target.size() - first, kFoldTurnBytes / element_size(fold.dtype));
    boost::container::small_vector<ReceiveLane*, 8> lanes;
    boost::container::small_vector<Place, 8> values;
    for (const int peer : fold.peers) {
      if (peer == Fold::kOwn) {
        values.emplace_back(fold.own);
        continue;
      }
      ReceiveLane& lane = *std::ranges::lower_bound(receives_, peer, {}, &Lane::rank);
      count = std::min(count, lane.acquire(op_));
      if (count == 0) break;
      lanes.push_back(&lane);
      values.push_back(lane.values());
    }
    if (count > 0) {
      run_fold(fold, {values.data(), values.size()}, {first, first + count}, *staging_,
               {0, scratch_bytes_});
      folds_.pass(count, fold.target);
    }
    for (ReceiveLane* lane : lanes) {
      lane->release(count);
      lane->publish();
    }
    return count > 0;
  }

  const Stage& stage_;
  SharedHost* host_;
  std::int64_t scratch_bytes_;
  std::int64_t received_ = 0;
  bool streams_ = false;
  bool is_long_ = false;
  boost::container::small_vector<SendLane, 3> sends_;
  boost::container::small_vector<ReceiveLane, 3> receives_;

  // Of the current run.
  std::string_view op_;
  const Storage* staging_ = nullptr;
  Cursor copies_;
  Cursor folds_;
  bool is_done_ = false;
};

}  // namespace

std::unique_ptr<StageRunner> make_direct(const Stage& stage, SharedHost* host,
                                         std::int64_t staging_limit) {
  return std::make_unique<Direct>(stage, host, staging_limit);
}

}  // namespace stridemesh::detail
