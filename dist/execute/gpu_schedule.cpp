#include <algorithm>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/gpu_schedule.h>
#include <stridemesh/dist/execute/peer_reads.h>
#include <stridemesh/dist/sync/control.h>

namespace stridemesh::detail {
namespace {

bool has_flows(const Stage& stage) { return !stage.sends.empty() || !stage.receives.empty(); }

}  // namespace

GpuSchedule::GpuSchedule(ContextState& state)
    : state_(state), device_(state.own_device(DeviceType::cuda)) {}

GpuSchedule::~GpuSchedule() = default;

void GpuSchedule::add_tensor(const DenseTensor& tensor) {
  if (tensor.has_storage()) storages_.push_back({&tensor.storage(), nullptr});
}

void GpuSchedule::add_stage(const Stage& stage, StageRunner& runner, const Storage& staging) {
  stages_.push_back({&stage, &runner, &staging});
}

bool GpuSchedule::uses_gpu() const {
  return std::ranges::any_of(stages_,
                             [&](const Bound& own) { return own.stage->device == device_; });
}

bool GpuSchedule::has_moved() const {
  return !is_bound_ || std::ranges::any_of(storages_, [](const Tracked& tracked) {
    return tracked.storage->data() != tracked.address;
  });
}

void GpuSchedule::bind() {
  is_bound_ = false;
  streams_.clear();
  if (peer_reads_) peer_reads_->note_move();
  for (Tracked& tracked : storages_) tracked.address = tracked.storage->data();
  for (const auto& [stage, runner, staging] : stages_) runner->bind(*staging);
  is_bound_ = true;
}

void GpuSchedule::make_lasting(std::string_view op, bool communicates) {
  Communicator& comm = state_.comm();
  bind();
  if (communicates && state_.reads_peer_gpus && state_.device == device_) {
    std::vector<const Stage*> stages;
    for (const Bound& bound : stages_) {
      if (bound.stage->device == device_ && has_flows(*bound.stage)) stages.push_back(bound.stage);
    }
    peer_reads_ = std::make_unique<PeerReads>(state_, stages);
    if (!peer_reads_->connect(op, comm)) peer_reads_.reset();
  }
  // The first run may be on another stream, or in a capture, which cannot wait for the tables.
  if (uses_gpu()) synchronize(device_);
}

bool GpuSchedule::is_captured() const {
  Device last = device_;
  bool found = is_capturing(device_);
  for (const Tracked& tracked : storages_) {
    if (tracked.storage->device() != last)
      found = found || is_capturing(last = tracked.storage->device());
  }
  return found;
}

void GpuSchedule::check_capturable(std::string_view op) const {
  const auto refuse = [&](const auto&... why) {
    fail<ValueError>(op, "rank ", state_.rank,
                     " cannot capture this run in a CUDA graph: ", why...);
  };
  for (const Tracked& tracked : storages_) {
    if (tracked.storage->device() == device_) continue;
    refuse("it has a tensor on ", tracked.storage->device(), ", and not all on ", device_);
  }
  for (const Bound& bound : stages_) {
    if (!has_flows(*bound.stage)) continue;
    if (bound.stage->device != device_) refuse("a peer's tensor is not on a GPU");
    if (!state_.supervisor().moves_in_place(DeviceType::cuda)) {
      refuse("over ", state_.comm_name(), " its bytes pass through the host; use nccl");
    }
  }
  if (has_moved()) refuse("a tensor's memory has moved; run it once outside the capture");
}

void GpuSchedule::begin_run(std::string_view op, const Wire* wire) {
  if (has_moved()) bind();
  if (uses_gpu() && std::ranges::count(streams_, current_stream(device_)) == 0) {
    DeviceBackend& backend = cuda_backend();
    const auto record_use = [&](const Storage& storage) {
      if (storage.device() == device_) backend.record_use(device_.index, storage.data());
    };
    for (const Tracked& tracked : storages_) record_use(*tracked.storage);
    for (const Bound& bound : stages_) record_use(*bound.staging);
    streams_.push_back(current_stream(device_));
  }
  reads_peers_ = peer_reads_ && peer_reads_->begin_run(op, wire->comm, is_capturing(device_));
}

bool GpuSchedule::run_directly(std::string_view op, const Wire* wire, const Stage& stage) {
  return reads_peers_ && peer_reads_->run(op, *wire, stage);
}

}  // namespace stridemesh::detail
