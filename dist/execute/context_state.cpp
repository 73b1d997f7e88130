#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/background.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/wire.h>
#include <stridemesh/dist/plan/plan_cache.h>
#include <stridemesh/dist/plan/traffic.h>
#include <stridemesh/dist/sync/step_log.h>
#include <stridemesh/dist/sync/supervisor.h>

namespace stridemesh::detail {

ContextState::ContextState(std::unique_ptr<Communicator> communicator, Device shard_device,
                           const ContextOptions& own_options)
    : rank(communicator->rank()),
      world_size(communicator->size()),
      device(shard_device),
      options(own_options),
      hosts(communicator->hosts()),
      comm_(std::make_unique<Supervisor>(std::move(communicator), options.timeout,
                                         options.fingerprints)),
      steps_(std::make_unique<StepLog>()),
      plans_(std::make_unique<PlanCache>()),
      background_(std::make_unique<Background>()) {}

ContextState::~ContextState() {
  if (!comm_->is_inherited()) return;
  // Their threads stayed with the parent, and their connections are still its own.
  static_cast<void>(background_.release());
  static_cast<void>(comm_.release());
}

Communicator& ContextState::comm() {
  if (!comm_->is_inherited()) await(background_->last());
  return *comm_;
}

Stats& ContextState::stats() {
  comm();
  return stats_;
}

Wire ContextState::wire() {
  comm();
  return {*comm_, hosts, stats_};
}

std::string ContextState::comm_name() const { return comm_->name(); }

bool ContextState::offers(Collective kind, DeviceType type, DType dtype, ReduceOp reduce) const {
  return comm_->offers(kind, type, dtype, reduce);
}

bool ContextState::allows_background() const {
  return comm_->allows_background_thread() && !comm_->is_inherited();
}

void ContextState::await(const std::shared_future<void>& job) {
  while (job.valid() && job.wait_for(kWaitSlice) != std::future_status::ready) {
    comm_->check_not_inherited("wait");
    try {
      poll_interrupt();
    } catch (...) {
      comm_->cancel();
      background_->last().wait();
      comm_->abort(interrupt_cause(rank));
      throw;
    }
  }
}

std::shared_future<void> ContextState::run_in_background(std::function<void(const Wire&)> job) {
  return background_->submit([this, job = std::move(job), shown_as = traced_rank()] {
    traced_rank() = shown_as;
    job({*comm_, hosts, stats_});
  });
}

void* ContextState::side_stream(Device on) {
  const std::lock_guard lock(tables_mutex_);
  Handle& stream = side_streams_[{on.type, on.index}];
  if (!stream) stream = backend_of("reshard_async", on).create_stream(on.index);
  return stream.get();
}

std::shared_ptr<const Plan> ContextState::plan_for(const MoveSpec& spec) {
  const std::lock_guard lock(tables_mutex_);
  return plans_->get(spec, hosts, rank);
}

int ContextState::mesh_id(const Dims& shape, const std::vector<int>& ranks) {
  const std::lock_guard lock(tables_mutex_);
  return mesh_ids_.try_emplace({shape, ranks}, static_cast<int>(mesh_ids_.size())).first->second;
}

}  // namespace stridemesh::detail
