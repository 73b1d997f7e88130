#include <algorithm>
#include <list>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/in_flight.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/rounds.h>
#include <stridemesh/dist/plan/traffic.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/dist/tensor/move_description.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/footprint.h>

namespace stridemesh::detail {
namespace {

/// Moves that are ready to run, on any thread. `op` and `moves` must outlive it.
class Job {
 public:
  Job(std::string_view op, ContextState& state, const std::vector<Move>& moves)
      : op_(op), supervisor_(state.supervisor()) {
    std::vector<DenseTensor> targets;
    targets.reserve(moves.size());
    for (const Move& move : moves) targets.push_back(move.target);
    const Footprint written(targets);
    bool communicates = false;
    for (const Move& move : moves) {
      const DenseTensor source = written.meets(move.source) ? snapshot(move.source) : move.source;
      Task task{state.plan_for(move.spec),
                source,
                move.target,
                wire_device(move, state),
                move.spec.source.layout.reduce,
                move.spec.accumulates(),
                move.transposes};
      waves_.resize(std::max<std::size_t>(waves_.size(), move.wave + 1));
      Wave& wave = waves_[move.wave];
      if (task.plan->starts_from_identity && move.target.has_storage()) {
        wave.identities.emplace_back(
            move.target, identity_of(move.spec.target.layout.reduce, move.target.dtype()));
      }
      communicates = communicates || task.plan->communicates;
      needs_calling_thread_ =
          needs_calling_thread_ || supervisor_.needs_calling_thread(task.wire_device.type);
      const std::optional<CollectivePattern>& pattern = task.plan->collective;
      // One of many small tensors is better off in the shared rounds.
      if (pattern && moves.size() == 1 && move.all_contiguous &&
          move.source.dtype() == move.target.dtype() &&
          move.source_device.type == move.target_device.type &&
          state.offers(pattern->kind, move.source_device.type, move.source.dtype(), task.reduce)) {
        call_ = collective_call(task, move.spec.target.layout.mesh);
      }
      for (const Device device : {move.source_device, move.target_device}) {
        if (!device.is_cpu() && std::count(devices_.begin(), devices_.end(), device) == 0) {
          devices_.push_back(device);
        }
      }
      wave.tasks.push_back(std::move(task));
    }
    if (!communicates) return;
    RankSet& rank_set = rank_set_of(moves);
    if (rank_set.place() < 0) return;
    mismatch_check_.emplace(
        op, rank_set,
        OpDescription{digest_of(moves) + (call_ ? 1 : 0),
                      [&moves] { return describe_moves(moves); }, check_of_sources(moves)});
  }

  const MismatchCheck* mismatch_check() const {
    return mismatch_check_ ? &*mismatch_check_ : nullptr;
  }
  const std::vector<Device>& devices() const { return devices_; }

  bool is_local() const { return !mismatch_check_; }
  bool needs_calling_thread() const { return needs_calling_thread_; }

  void run_locally() const {
    for (const Wave& wave : waves_) {
      wave.fill_identities();
      for (const Task& task : wave.tasks) {
        for (const int piece : task.plan->kept) {
          task.keep(piece, {0, task.plan->pieces[piece].size()});
        }
      }
    }
  }

  void run(const Wire& wire) const {
    if (is_local()) return run_locally();
    const Supervisor::Lock lock = supervisor_.lock_for(op_);
    mismatch_check_->hold(supervisor_);
    try {
      run_waves(wire);
    } catch (...) {
      supervisor_.fail_inside(op_);
    }
  }

 private:
  void run_waves(const Wire& wire) const {
    for (const Wave& wave : waves_) {
      wave.fill_identities();
      if (!call_) {
        run_rounds(op_, wire, wave.tasks);
      } else if (call_->count > 0) {
        wire.comm.run_collective(op_, *call_);
        count_as_planned(wire, wave.tasks.front());
      }
    }
  }

  struct Wave {
    std::vector<Task> tasks;
    std::vector<std::pair<DenseTensor, Scalar>> identities;

    void fill_identities() const {
      for (const auto& [target, identity] : identities) fill_(target, identity);
    }
  };

  static Device wire_device(const Move& move, const ContextState& state) {
    const DeviceType type = move.source_device.type;
    return type == move.target_device.type ? state.own_device(type) : Device::cpu();
  }

  /// Its count is 0 where this rank has no part in it.
  static CollectiveCall collective_call(const Task& task, const ProcessMesh& mesh) {
    const CollectivePattern& pattern = *task.plan->collective;
    CollectiveCall call{pattern.kind,           {}, task.wire_device,    task.source.raw_data(),
                        task.target.raw_data(), 0,  task.target.dtype(), task.reduce};
    if (!task.target.has_storage()) return call;
    call.ranks = pattern.ranks_with(mesh, mesh.position());
    call.count = (pattern.kind == Collective::all_gather ? task.source : task.target).numel();
    return call;
  }

  /// A back end's own collective picks its own routes, so the plan's stand in for them.
  static void count_as_planned(const Wire& wire, const Task& task) {
    const std::int64_t size = element_size(task.target.dtype());
    for (const PhasePlan& phase : task.plan->phases) {
      for (const Transfer& sent : phase.sends) wire.count_sent(sent.peer, sent.range.size() * size);
      for (const Transfer& got : phase.receives)
        wire.stats.bytes_received += got.range.size() * size;
    }
  }

  std::string_view op_;
  Supervisor& supervisor_;
  std::vector<Wave> waves_;
  std::optional<MismatchCheck> mismatch_check_;
  std::optional<CollectiveCall> call_;
  std::vector<Device> devices_;
  bool needs_calling_thread_ = false;
};

bool is_transposed(const DistTensor& x) {
  const Geometry& model = DistAccess::parts(x).model;
  Dims dims = dims_by_stride(model);
  dims.erase(dims.begin(), std::find_if(dims.begin(), dims.end(),
                                        [&](std::int64_t d) { return model.strides[d] != 0; }));
  return !dims.empty() && dims.front() != *std::max_element(dims.begin(), dims.end());
}

/// Applies no_communication() and dry runs. Returns whether the moves are to be run.
bool admit(std::string_view op, ContextState& state, const std::vector<Move>& moves) {
  state.supervisor().check_usable(op);
  if (moves.empty()) return false;
  if (state.no_communication_depth == 0 && !state.dry_run) return true;
  for (const Move& move : moves) {
    Traffic traffic = tally(move.spec, state.hosts, move.source.dtype(), move.target.dtype());
    if (state.no_communication_depth > 0 && traffic.bytes > 0) {
      fail<ValueError>(op, "this would move ", traffic.bytes,
                       " bytes inside no_communication(), from ", move.spec.source.layout, " to ",
                       move.spec.target.layout);
    }
    traffic.op = op;
    if (state.dry_run) state.dry_run->push_back(std::move(traffic));
  }
  return !state.dry_run;
}

/// In a catch block, before a move has begun.
void abandon_if_awaited(std::string_view op, const Context& context, const MoveSpec& spec) {
  if (context.state().plan_for(spec)->communicates) among_peers(op, context, [] { throw; });
}

Job make_job(std::string_view op, const Context& context, const std::vector<Move>& moves) {
  try {
    return {op, context.state(), moves};
  } catch (...) {
    for (const Move& move : moves) abandon_if_awaited(op, context, move.spec);
    throw;
  }
}

/// Carries a job's place in the order of a device's work from one stream to another.
struct Handover {
  Device device;
  void* stream;
  Handle event;

  DeviceBackend& backend() const { return backend_of("reshard_async", device); }
  void record() { event = backend().record_event(device.index); }
  void await() const { backend().wait_event(device.index, event); }
};

/// A job on the context's side streams. The waiter owns it, so that memory is released on the
/// caller's thread and stream.
struct AsyncJob {
  AsyncJob(std::string_view name, const Context& context, std::vector<Move> own_moves)
      : op(name), moves(std::move(own_moves)), job(make_job(op, context, moves)) {
    for (const Device device : job.devices()) {
      handovers.push_back({device, context.state().side_stream(device), nullptr});
      handovers.back().record();
    }
  }

  void run(const Wire& wire) {
    const TraceScope span(TraceKind::op, op, [&] { return describe_moves(moves); });
    std::list<StreamGuard> on_side_streams;
    for (const Handover& handover : handovers) {
      on_side_streams.emplace_back(handover.device, handover.stream);
      handover.await();
    }
    job.run(wire);
    for (Handover& handover : handovers) handover.record();
  }

  std::string op;
  std::vector<Move> moves;
  Job job;
  std::vector<Handover> handovers;
};

}  // namespace

Move copy_move(std::string_view op, const DistTensor& target, const DistTensor& source) {
  if (target.context() != source.context()) {
    fail<ValueError>(op, "the two tensors belong to different contexts");
  }
  check_readable(op, source);
  const Distribution& from = DistAccess::layout(source);
  Move move{{{from}, {DistAccess::layout(target)}},
            source.local(),
            target.local(),
            source.device(),
            target.device(),
            DistAccess::shards_are_contiguous(source) && DistAccess::shards_are_contiguous(target)};
  // Strides may shape the messages only if all ranks of the move know them.
  const auto all_know = [&](const DistTensor& x) {
    return !DistAccess::parts(x).has_private_strides || source.mesh() == target.mesh();
  };
  for (int d = 0; d < source.ndim() && all_know(source); ++d) {
    move.spec.repeated[d] =
        from.shape[d] > 1 && DistAccess::strides(source).repeats(d) && !from.is_sharded(d);
  }
  move.spec.may_stay_partial = source.dtype() == target.dtype();
  move.transposes =
      (all_know(source) && is_transposed(source)) || (all_know(target) && is_transposed(target));
  move.source_history = HistoryRef(source);
  move.target_history = HistoryRef(target);
  return move;
}

void run_moves(std::string_view op, const Context& context, const std::vector<Move>& moves) {
  ContextState& state = context.state();
  if (!admit(op, state, moves)) return;
  const TraceScope span(TraceKind::op, op, [&] { return describe_moves(moves); });
  const Job job = make_job(op, context, moves);
  // Asking for the wire waits for work in the background, which a local copy need not do.
  job.is_local() ? job.run_locally() : job.run(state.wire());
  record_moves(op, moves, job.mismatch_check());
}

CopyHandle start_moves(std::string_view op, const Context& context,
                       const std::vector<Move>& moves) {
  ContextState& state = context.state();
  if (!admit(op, state, moves)) return {};
  std::vector<DenseTensor> sources;
  std::vector<DenseTensor> targets;
  std::vector<Move> own_moves = moves;
  for (Move& move : own_moves) {
    move.source = unguarded(sources.emplace_back(move.source));
    move.target = unguarded(targets.emplace_back(move.target));
  }
  const auto work = std::make_shared<AsyncJob>(op, context, std::move(own_moves));
  record_moves(op, moves, work->job.mismatch_check());
  std::shared_future<void> done;
  if (state.allows_background() && !work->job.needs_calling_thread()) {
    done = state.run_in_background([&work = *work](const Wire& wire) { work.run(wire); });
  } else {
    work->run(state.wire());
  }
  const auto in_flight = std::make_shared<InFlight>(sources, targets, [context, work, done] {
    if (done.valid()) {
      context.state().await(done);
      done.get();
    }
    for (const Handover& handover : work->handovers) handover.await();
  });
  return CopyHandle(MoveWaiter{[in_flight] { in_flight->wait(); }});
}

DistTensor allocate_target(std::string_view op, const DistTensor& x, const Distribution& layout,
                           DType dtype) {
  try {
    return allocate(op, layout, dtype, x.device(), x.memory_layout());
  } catch (const ValueError&) {
    throw;  // The layout itself is at fault, on every rank.
  } catch (...) {
    abandon_if_awaited(op, x.context(), {{DistAccess::layout(x)}, {layout}});
    throw;
  }
}

void move_into(std::string_view op, const DistTensor& target, const DistTensor& source) {
  run_moves(op, target.context(), {copy_move(op, target, source)});
}

void move_into_new(std::string_view op, const DistTensor& target, const DistTensor& source) {
  std::vector<Move> moves;
  moves.push_back(copy_move(op, target, source));
  moves.back().target_is_new = true;
  run_moves(op, target.context(), moves);
}

}  // namespace stridemesh::detail
