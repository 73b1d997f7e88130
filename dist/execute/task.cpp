#include <algorithm>
#include <map>

#include <stridemesh/dist/execute/task.h>

namespace stridemesh::detail {
namespace {

/// Turns one phase of a task's plan into flows.
class PhaseBinder {
 public:
  PhaseBinder(Schedule& schedule, const Task& task, Phase phase)
      : schedule_(schedule),
        task_(task),
        phase_(phase),
        own_(task.plan.in(phase)),
        wire_(wire_dtype(phase, task.plan.reduces(), task.source.dtype(), task.target.dtype())),
        device_(wire_device(task.source_memory, task.target_memory)),
        sending_side_(sends_from_target(phase, task.plan.reduces()) ? kTarget : kSource),
        may_be_direct_(task.source_memory.device == DeviceType::cpu &&
                       task.target_memory.device == DeviceType::cpu && !task.spec.accumulates() &&
                       (phase != Phase::reduce || task.plan.is_on_one_host)) {}

  void bind() {
    // Ranks with no part in it must keep the same time too, unless no rank has rounds.
    if (!may_be_direct_ || !schedule_.is_one_shared_host()) {
      total_ = own_.most_elements * element_size(wire_);
      start_ = std::exchange(stage(false).duration, stage(false).duration + total_);
    }
    for (const Portion& portion : own_.sends) add_flows(portion, true);
    if (phase_ == Phase::reduce) return add_folds();
    for (const Portion& portion : own_.receives) add_flows(portion, false);
  }

 private:
  Stage& stage(bool is_direct) {
    return schedule_.stage({Schedule::Order::layouts, phase_, device_, is_direct});
  }
  bool is_direct(int peer) const { return may_be_direct_ && schedule_.shares_host_with(peer); }
  const DenseTensor& shard(Side side) const {
    return side == kSource ? task_.source : task_.target;
  }
  const Memory& memory(Side side) const {
    return side == kSource ? task_.source_memory : task_.target_memory;
  }

  /// Calls `visit(slab, time)` for the slabs of a portion as they travel.
  template <class Visit>
  void for_each_slab(const Portion& portion, const Visit& visit) const {
    const Range& range = portion.range;
    const std::int64_t duration =
        duration_of(range.size() * element_size(wire_), total_, own_.most_portions);
    const auto time_of = [&](std::int64_t position) {
      return start_ + scaled(position - range.begin, duration, range.size());
    };
    task_.plan.pieces[portion.piece].for_each_slab(range, [&](const Slab& slab) {
      if (!is_direct(portion.peer)) {
        return visit(slab, {time_of(slab.wire_offset), time_of(slab.wire_offset + slab.size())});
      }
      slab.for_each_band(memory(sending_side_).minor_dim, task_.target_memory.minor_dim,
                         element_size(wire_), [&](const Slab& band) { visit(band, {}); });
    });
  }

  bool is_unstaged(const Portion& portion) const {
    const Piece& piece = task_.plan.pieces[portion.piece];
    const auto lies_flat = [&](Side side) {
      return memory(side).is_contiguous && memory(side).device == device_ &&
             shard(side).dtype() == wire_ && piece.flat_start(side);
    };
    return phase_ != Phase::reduce && !task_.spec.accumulates() && !is_direct(portion.peer) &&
           schedule_.sends_unstaged(device_, portion.range.size() * element_size(wire_)) &&
           lies_flat(sending_side_) && lies_flat(kTarget);
  }

  void add_flows(const Portion& portion, bool sends) {
    Stage& own = stage(is_direct(portion.peer));
    std::vector<Flow>& flows = sends ? own.sends : own.receives;
    const Side side = sends ? sending_side_ : kTarget;
    if (is_unstaged(portion)) {
      const std::int64_t start = *task_.plan.pieces[portion.piece].flat_start(side);
      const Range elements{start + portion.range.begin, start + portion.range.end};
      flows.push_back({Box(shard(side), elements), portion.peer, wire_, true});
      return;
    }
    const int adds_as = !sends && task_.spec.accumulates() ? portion.source_block : -1;
    const int fold = phase_ == Phase::reduce ? 0 : -1;
    for_each_slab(portion, [&](const Slab& slab, Range time) {
      flows.push_back(
          {Box(shard(side), slab, side, !sends), portion.peer, wire_, false, time, adds_as, fold});
    });
  }

  void add_folds() {
    std::map<int, std::vector<const Portion*>> by_source_block;
    for (const Portion& portion : own_.receives) {
      by_source_block[portion.source_block].push_back(&portion);
    }
    for (const auto& [block, portions] : by_source_block) add_folds(portions);
  }

  /// The portions are the same range of one piece, from each peer that has a partial value of it.
  void add_folds(const std::vector<const Portion*>& portions) {
    std::vector<int> peers(task_.plan.partial_values, Fold::kOwn);
    for (const Portion* portion : portions) peers[portion->partial_value] = portion->peer;
    Stage& own = stage(is_direct(portions.front()->peer));
    for_each_slab(*portions.front(), [&](const Slab& slab, Range time) {
      const auto number = static_cast<int>(own.folds.size());
      Fold& fold = own.folds.emplace_back(Fold{Box(task_.target, slab, kTarget, true),
                                               task_.spec.source.layout.reduce, wire_, own.device,
                                               task_.spec.accumulates(), peers});
      for (int k = 0; k < std::ssize(peers); ++k) {
        if (peers[k] == Fold::kOwn) {
          fold.own = Box(task_.source, slab, kSource, false);
        } else {
          own.receives.push_back({fold.target, peers[k], wire_, false, time, k, number});
        }
      }
    });
  }

  Schedule& schedule_;
  const Task& task_;
  Phase phase_;
  const PhasePlan& own_;
  DType wire_;
  DeviceType device_;
  Side sending_side_;
  bool may_be_direct_;
  std::int64_t start_ = 0;  // The task's interval on the time line of its rounds.
  std::int64_t total_ = 0;
};

}  // namespace

void add_task(Schedule& schedule, const Task& task) {
  constexpr Schedule::Order kOrder = Schedule::Order::layouts;
  if (task.plan.starts_from_identity && task.target.has_storage()) {
    schedule.add_fill(kOrder, task.target,
                      identity_of(task.spec.target.layout.reduce, task.target.dtype()));
  }
  for (const int kept : task.plan.kept) {
    if (task.spec.accumulates()) break;
    const Piece& piece = task.plan.pieces[kept];
    piece.for_each_slab({0, piece.size()}, [&](const Slab& slab) {
      schedule.add_copy(
          kOrder, {Box(task.target, slab, kTarget, true), Box(task.source, slab, kSource, false)});
    });
  }
  if (!task.plan.communicates) return;
  for (const Phase phase : kPhases) {
    if (task.plan.in(phase).most_elements > 0) PhaseBinder(schedule, task, phase).bind();
  }
}

}  // namespace stridemesh::detail
