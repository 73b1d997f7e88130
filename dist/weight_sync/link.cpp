// See Note [Weight sync] in link.h.

#include <algorithm>
#include <filesystem>
#include <set>
#include <unordered_map>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/plan/piece.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/dist/transport/host_segment.h>
#include <stridemesh/dist/transport/host_staged.h>
#include <stridemesh/dist/transport/nccl_communicator.h>
#include <stridemesh/dist/transport/shared_memory_communicator.h>
#include <stridemesh/dist/transport/ucx_communicator.h>
#include <stridemesh/dist/weight_sync/link.h>

namespace stridemesh::detail {
namespace {

/// Rounds over sockets then stay in the caches.
constexpr std::int64_t kMostSocketStaging = 16 << 20;

/// Equal for the processes that can pass each other memory, which takes one network namespace.
std::string machine_name() {
  std::error_code ignored;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::string id = boot_id();
  return concat(id.empty() ? name.data() : id,
                std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored).native());
}

Context join_ranks(SocketMesh& mesh, const Terms& terms, const LinkSettings& settings) {
  std::unique_ptr<Communicator> comm = mesh.make_communicator(settings.host, settings.timeout);
  const bool offers_gpu =
      settings.nccl && !terms.deltas && settings.device.type == DeviceType::cuda && has_nccl();
  RecordWriter own;
  own.number(settings.direct_copies);
  own.number(settings.ucx);
  own.number(settings.cuda_ipc && settings.device.type == DeviceType::cuda);
  own.text(offers_gpu ? concat(boot_id(), cuda_backend().identity(settings.device.index)) : "");

  bool direct_copies = true;
  bool cuda_ipc = true;
  bool ucx = !Hosts(comm->hosts()).is_single();
  std::set<std::string> gpus;
  for (const std::string& bytes : all_gather_unchecked(*comm, kWeightSync, own.bytes())) {
    RecordReader in(bytes);
    direct_copies = in.number<bool>() && direct_copies;
    ucx = in.number<bool>() && ucx;
    cuda_ipc = in.number<bool>() && cuda_ipc;
    if (const std::string_view gpu = in.text(); !gpu.empty()) gpus.emplace(gpu);
  }
  if (ucx) {
    const std::string host = mesh.socket(mesh.rank() == 0 ? 1 : 0).local_address().host;
    comm = over_ucx(std::move(comm), settings.timeout, interface_of(host));
  }
  if (direct_copies) comm = with_shared_memory(std::move(comm), settings.timeout);
  const bool nccl = std::ssize(gpus) == mesh.size();
  comm = nccl ? make_nccl_communicator(std::move(comm), settings.device, settings.timeout, false)
              : with_host_staging(std::move(comm));
  const std::int64_t staging =
      nccl ? terms.staging_bytes : std::min(terms.staging_bytes, kMostSocketStaging);
  Context context = make_context(std::move(comm), settings.device,
                                 {settings.timeout, staging, true, direct_copies});
  context.state().reads_peer_gpus = direct_copies && cuda_ipc;
  context.state().gathers_messages = !nccl && !ucx && !terms.deltas;
  return context;
}

}  // namespace

LinkSettings::LinkSettings(const Context& own, std::optional<Seconds> own_timeout)
    : host(machine_name()),
      device(own.device()),
      timeout(own_timeout.value_or(own.options().timeout)),
      direct_copies(own.options().direct_copies) {
  // Hosts that the job tells apart stay apart, even on one machine.
  const std::vector<std::string> names = all_gather_bytes(own.state().comm(), kWeightSync, host);
  const Hosts& hosts = own.state().hosts;
  int earlier = 0;
  for (int rank = 0; rank < hosts.host_of(own.rank()); ++rank) {
    earlier += hosts.host_of(rank) == rank && names[rank] == host ? 1 : 0;
  }
  host += concat(" ", earlier);
}

Link::Link(SocketMesh& mesh, const Terms& terms, const LinkSettings& settings)
    : mesh_(mesh),
      deltas_(terms.deltas),
      checksums_(settings.checksums),
      context_(join_ranks(mesh, terms, settings)) {}

void Link::plan(std::vector<TransferEntry> entries, bool strict) {
  transfer_.reset();
  devices_ = devices_of(entries);
  const bool is_engine = mesh_.rank() >= mesh_.trainer_ranks();
  std::unordered_map<std::shared_ptr<const DistAttr>, std::shared_ptr<const DistAttr>> joint_attrs;
  std::array<TransferSide, 2> sides;
  for (TransferEntry& entry : entries) {
    std::shared_ptr<const DistAttr>& attr = joint_attrs[entry.attr];
    if (entry.attr && !attr) {
      Distribution layout = DistAccess::layout(*entry.attr);
      std::vector<int> ranks = layout.mesh.ranks();
      for (int& rank : ranks) rank += is_engine ? mesh_.trainer_ranks() : 0;
      layout.mesh = ProcessMesh(context_, layout.mesh.shape(), {}, std::move(ranks));
      attr = std::make_shared<const DistAttr>(layout);
    }
    entry.attr = attr;
    entry.history = nullptr;
    sides[is_engine ? kTarget : kSource].add_entry(std::move(entry));
  }
  transfer_.emplace(
      context_, sides[kTarget], sides[kSource],
      TransferOptions{.strict = strict, .checksums = checksums_, .name = std::string(kWeightSync)});
}

std::string Link::copy(const std::function<void()>& check) {
  if (!transfer_) fail<CommError>(kWeightSync, "a peer wants a copy that was never planned");
  std::string failure;
  mesh_.use_deltas(deltas_);
  try {
    transfer_->run(check);
  } catch (const CommError&) {
    throw;
  } catch (const Error& error) {
    context_.state().supervisor().check_usable(kWeightSync);
    failure = error.what();
  }
  mesh_.use_deltas(false);
  synchronize_all(devices_);
  // NCCL's kernels also end when they are aborted, which only the next op reports.
  if (context_.comm_name() == "nccl") context_.barrier();
  return failure;
}

std::vector<Device> devices_of(std::span<const TransferEntry> entries) {
  std::vector<Device> devices;
  for (const TransferEntry& entry : entries) {
    const Device device = entry.local.device();
    if (!device.is_cpu() && std::ranges::count(devices, device) == 0) devices.push_back(device);
  }
  return devices;
}

void synchronize_all(std::span<const Device> devices) {
  for (const Device device : devices) backend_of(kWeightSync, device).synchronize(device.index);
}

bool agree_on_version(std::string_view op, const Context& context, std::int64_t version,
                      const std::function<bool()>& work) {
  Communicator& comm = context.state().comm();
  std::string sign = "!";
  const std::string failure = failure_of(op, [&] { sign = work() ? "+" : "-"; });
  const std::vector<std::string> calls = all_gather_bytes(comm, op, concat(sign, version));
  const auto any = [&](char wanted) {
    return std::ranges::any_of(calls, [&](const std::string& call) { return call[0] == wanted; });
  };
  if (any('!')) throw_first_failure(comm, op, failure);
  for (int rank = 1; rank < std::ssize(calls); ++rank) {
    if (calls[rank].substr(1) == calls[0].substr(1)) continue;
    fail<ValueError>(op, "rank 0 names version ", calls[0].substr(1), ", but rank ", rank,
                     " version ", calls[rank].substr(1));
  }
  return !any('-');
}

void check_seconds(std::string_view op, std::string_view name, Seconds time, bool may_be_zero) {
  if (time.count() > 0 || (may_be_zero && time.count() == 0)) return;
  fail<ValueError>(op, name, " must be ", may_be_zero ? "0 or more" : "positive", ", but it is ",
                   Scalar(time.count()), " s");
}

}  // namespace stridemesh::detail
