#include <algorithm>
#include <utility>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/dist/execute/direct.h>
#include <stridemesh/dist/execute/rounds.h>
#include <stridemesh/dist/execute/schedule.h>
#include <stridemesh/transform/aliasing.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

/// Smaller flows are better off packed together.
constexpr std::int64_t kSmallestUnstaged = 256 << 10;
constexpr std::int64_t kSmallestGathered = 4 << 10;

}  // namespace

Schedule::Schedule(ContextState& state, std::vector<DenseTensor> sources,
                   std::vector<DenseTensor> targets, bool may_overlap)
    : state_(state),
      host_(state.options.direct_copies ? state.supervisor().shared_host() : nullptr),
      sources_(std::move(sources)),
      targets_(std::move(targets)) {
  const Aliases aliases = find_aliases(sources_, targets_, may_overlap);
  for (const std::size_t i : aliases.written_sources) {
    const DenseTensor& source = replaced_.emplace_back(without_repeats(sources_[i]));
    const DenseTensor& copy =
        replaced_.emplace_back(empty(source.shape(), source.dtype(), source.device()));
    sources_[i] = expand(copy, sources_[i].shape());
    add_copy(Order::snapshots, {Box(copy), Box(source)});
  }
  for (const std::size_t i : aliases.later_targets) {
    const DenseTensor& target = replaced_.emplace_back(targets_[i]);
    targets_[i] = empty(target.shape(), target.dtype(), target.device());
    last_writes_.emplace_back(&target, &targets_[i]);
  }
}

bool Schedule::sends_unstaged(DeviceType device, std::int64_t bytes) const {
  return bytes >= (state_.gathers_messages ? kSmallestGathered : kSmallestUnstaged) &&
         state_.supervisor().moves_in_place(device);
}

Stage& Schedule::stage(const Route& route) {
  return steps_.try_emplace(route, Step{{state_.own_device(route.device)}}).first->second.stage;
}

void Schedule::add_copy(Order order, LocalCopy copy) {
  const DeviceType to = copy.target.tensor().device().type;
  const DeviceType from = copy.source.tensor().device().type;
  const bool is_direct = to == DeviceType::cpu && from == DeviceType::cpu;
  stage({order, Phase::direct, to == from ? to : DeviceType::cpu, is_direct})
      .copies.push_back(std::move(copy));
}

void Schedule::add_fill(Order order, const DenseTensor& target, const Scalar& value) {
  stage({order, Phase::reduce, DeviceType::cpu, false}).fills.emplace_back(&target, value);
}

void Schedule::finish() {
  std::array<std::int64_t, std::tuple_size_v<decltype(staging_)>> bytes{};
  for (auto& [route, step] : steps_) {
    for (std::vector<Flow>* flows : {&step.stage.sends, &step.stage.receives}) {
      if (!std::ranges::is_sorted(*flows, {}, &Flow::peer)) {
        std::ranges::stable_sort(*flows, {}, &Flow::peer);
      }
    }
    const std::int64_t limit = state_.options.staging_bytes;
    step.runner =
        route.is_direct ? make_direct(step.stage, host_, limit) : make_rounds(step.stage, limit);
    std::int64_t& most = bytes.at(static_cast<std::size_t>(route.device));
    most = std::max(most, step.runner->staging_bytes());
  }
  for (std::size_t type = 0; type < bytes.size(); ++type) {
    if (bytes[type] == 0) continue;
    staging_[type] = Storage::allocate(bytes[type], state_.own_device(DeviceType(type)));
  }
  if (state_.device.type != DeviceType::cuda &&
      std::ranges::count(devices(), DeviceType::cuda, &Device::type) == 0) {
    return;
  }
  gpu_ = std::make_unique<GpuSchedule>(state_);
  for (const DenseTensor& x : sources_) gpu_->add_tensor(x);
  for (const DenseTensor& x : targets_) gpu_->add_tensor(x);
  for (const DenseTensor& x : replaced_) gpu_->add_tensor(x);
  for (auto& [route, step] : steps_) {
    gpu_->add_stage(step.stage, *step.runner, staging_[static_cast<std::size_t>(route.device)]);
  }
}

std::vector<Device> Schedule::devices() const {
  std::vector<Device> devices;
  for (const std::vector<DenseTensor>* tensors : {&sources_, &targets_}) {
    for (const DenseTensor& x : *tensors) {
      if (!x.device().is_cpu() && std::ranges::count(devices, x.device()) == 0) {
        devices.push_back(x.device());
      }
    }
  }
  return devices;
}

bool Schedule::needs_calling_thread() const {
  return std::ranges::any_of(steps_, [&](const auto& step) {
    return state_.supervisor().needs_calling_thread(step.first.device);
  });
}

Schedule::Bytes Schedule::bytes() const {
  Bytes bytes;
  for (const auto& [route, step] : steps_) {
    for (const Flow& flow : step.stage.sends) bytes.sent += flow.bytes();
    for (const Flow& flow : step.stage.receives) bytes.received += flow.bytes();
    for (const LocalCopy& copy : step.stage.copies) {
      bytes.copied += copy.target.size() * element_size(copy.target.dtype());
    }
  }
  for (const auto& [target, buffer] : last_writes_) bytes.copied += target->nbytes();
  return bytes;
}

void Schedule::run(std::string_view op, const Wire* wire, const std::function<void()>& inspect) {
  if (gpu_) gpu_->begin_run(op, wire);
  for (auto& [route, step] : steps_) {
    std::optional<TraceScope> span;
    if (route.order == Order::snapshots) span.emplace(TraceKind::copy, "snapshot");
    for (const auto& [target, value] : step.stage.fills) fill_(*target, value);
    const Storage& staging = staging_[static_cast<std::size_t>(route.device)];
    if (!gpu_ || !gpu_->run_directly(op, wire, step.stage)) step.runner->run(op, wire, staging);
  }
  if (inspect) inspect();
  for (const auto& [target, buffer] : last_writes_) copy_disjoint(*target, *buffer);
  if (wire == nullptr) return;
  std::int64_t staged = 0;
  for (const Storage& staging : staging_) staged += staging.nbytes();
  wire->stats.peak_staging_bytes = std::max(wire->stats.peak_staging_bytes, staged);
}

}  // namespace stridemesh::detail
