#include <algorithm>
#include <array>
#include <set>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/custom_communicator.h>
#include <stridemesh/dist/transport/host_staged.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/dist/transport/mpi_library.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/dist/transport/nccl_communicator.h>
#include <stridemesh/dist/transport/shared_memory_communicator.h>
#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/launch/startup.h>

namespace stridemesh {
namespace detail {
namespace {

std::string describe(const InitOptions& options) {
  constexpr std::array kDevices{"auto", "cpu", "cuda", "custom"};
  constexpr std::array kComms{"auto", "mpi", "nccl"};
  const std::int64_t staging = options.context.staging_bytes;
  return concat("(device ", kDevices.at(static_cast<std::size_t>(options.device)), ", comm ",
                kComms.at(static_cast<std::size_t>(options.comm)), ", timeout ",
                Scalar(options.context.timeout.count()), " s, staging ",
                staging == ContextOptions::kAutomatic ? "auto" : concat(staging, " bytes"),
                ", fingerprints ", options.context.fingerprints ? "on" : "off", ", direct copies ",
                options.context.direct_copies ? "on" : "off", ")");
}

/// Checks that all ranks have the same options, and returns what carries their host memory.
std::unique_ptr<Communicator> connect_hosts(std::unique_ptr<Communicator> host,
                                            const InitOptions& options) {
  const std::string own = describe(options);
  const std::string first = broadcast_bytes(*host, "init", 0, own);
  agree(*host, "init", [&] {
    if (own != first) {
      fail<ValueError>("init", "all ranks need the same options, but rank 0 has ", first,
                       " and rank ", host->rank(), " has ", own);
    }
  });
  if (!options.context.direct_copies) return host;
  return with_shared_memory(std::move(host), startup_timeout(options));
}

/// How a rank picks among the devices of its host.
struct DevicePick {
  std::optional<int> chosen;
  int local_rank;

  Device of(DeviceType type) const {
    const int count = type == DeviceType::cpu ? 1 : device_count(type);
    if (chosen && (*chosen < 0 || *chosen >= count)) {
      fail<DeviceError>("init", "there is no device ", type, ":", *chosen, "; this rank sees ",
                        count);
    }
    return {type, chosen.value_or(local_rank % std::max(1, count))};
  }
};

int count_earlier_ranks_on_host(const Communicator& host) {
  const std::vector<int>& hosts = host.hosts();
  return static_cast<int>(
      std::count(hosts.begin(), hosts.begin() + host.rank(), hosts[host.rank()]));
}

std::vector<GpuReport> gather_gpu_reports(Communicator& host, const DevicePick& pick) {
  std::string own;  // A sign for found or not, then the identity or the reason.
  agree(host, "init", [&] {
    DeviceBackend& cuda = cuda_backend();
    own = cuda.device_count() > 0 ? concat("+", cuda.identity(pick.of(DeviceType::cuda).index))
                                  : concat("-", cuda.why_unavailable());
  });
  std::vector<GpuReport> reports;
  for (const std::string& text : all_gather_bytes(host, "init", own)) {
    GpuReport report;
    report.host = host.hosts()[reports.size()];
    (text.starts_with('+') ? report.identity : report.why_none) = text.substr(1);
    reports.push_back(std::move(report));
  }
  return reports;
}

/// NCCL is large, so only a job that has GPUs and leaves the choice to us loads it here.
bool all_can_load_nccl(Communicator& host, CommChoice comm, std::span<const GpuReport> reports) {
  const auto lacks_gpu = [](const GpuReport& report) { return report.identity.empty(); };
  if (comm != CommChoice::automatic || reports.empty() || std::ranges::any_of(reports, lacks_gpu)) {
    return false;
  }
  return std::ranges::count(all_gather_bytes(host, "init", has_nccl() ? "+" : "-"), "-") == 0;
}

}  // namespace

Setup choose_setup(DeviceChoice device, CommChoice comm, std::span<const GpuReport> reports,
                   bool all_have_nccl) {
  const bool wants_nccl = comm == CommChoice::nccl;
  if (device == DeviceChoice::cpu || device == DeviceChoice::custom) {
    const DeviceType type = device == DeviceChoice::cpu ? DeviceType::cpu : DeviceType::custom;
    if (wants_nccl) fail<ValueError>("init", "nccl needs the device cuda, not ", type);
    return {};
  }
  std::set<std::pair<int, std::string>> gpus;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const GpuReport& report = reports[rank];
    if (!report.identity.empty()) {
      gpus.emplace(report.host, report.identity);
    } else if (device == DeviceChoice::cuda || wants_nccl) {
      fail<DeviceError>("init", wants_nccl ? "nccl" : "cuda", " needs a GPU, but rank ", rank,
                        " has none: ", report.why_none);
    } else {
      return {};
    }
  }
  const bool shared = gpus.size() < reports.size();
  const bool nccl = wants_nccl || (comm == CommChoice::automatic && all_have_nccl && !shared);
  return {.cuda = true, .nccl = nccl, .ranks_share_a_gpu = shared};
}

Seconds startup_timeout(const InitOptions& options) {
  return options.context.timeout.count() > 0 ? options.context.timeout : std::chrono::minutes(1);
}

Startup start_on(std::unique_ptr<Communicator> host, const InitOptions& options,
                 std::optional<int> gpu, std::optional<int> local_rank) {
  const TraceScope span("init");
  host = connect_hosts(std::move(host), options);
  const DevicePick pick{gpu, local_rank.value_or(count_earlier_ranks_on_host(*host))};
  const bool custom = options.device == DeviceChoice::custom;
  // A job that asks for another device never wakes the CUDA driver.
  const std::vector<GpuReport> reports = custom || options.device == DeviceChoice::cpu
                                             ? std::vector<GpuReport>()
                                             : gather_gpu_reports(*host, pick);
  const Setup setup = choose_setup(options.device, options.comm, reports,
                                   all_can_load_nccl(*host, options.comm, reports));
  Device device = setup.cuda ? pick.of(DeviceType::cuda) : Device::cpu();
  if (custom || options.device == DeviceChoice::cpu) {
    agree(*host, "init", [&] {
      device = pick.of(custom ? DeviceType::custom : DeviceType::cpu);
      backend_of("init", device);
    });
  }
  auto communicator =
      setup.nccl ? make_nccl_communicator(std::move(host), device, startup_timeout(options),
                                          setup.ranks_share_a_gpu)
                 : with_host_staging(std::move(host));
  return {make_context(std::move(communicator), device, options.context), setup};
}

Context start_on_nccl(std::unique_ptr<Communicator> host, ncclComm* caller_comm,
                      const ContextOptions& options) {
  const TraceScope span("init");
  const InitOptions all{DeviceChoice::cuda, CommChoice::nccl, options};
  host = connect_hosts(std::move(host), all);
  NcclLink link = borrow_nccl(std::move(host), caller_comm, startup_timeout(all));
  return make_context(std::move(link.communicator), link.device, options);
}

std::optional<int> rank_on_host() {
  const std::optional<Launcher> launcher = find_launcher();
  return launcher ? launcher->local_rank : std::nullopt;
}

Context start_on_mpi_handle(int handle, const InitOptions& options) {
  refuse_alone_with_mpi(options);
  auto host = mpi_library().make_communicator(handle, startup_timeout(options));
  return start_on(std::move(host), options, options.device_index, rank_on_host()).context;
}

void refuse_alone_with_mpi(const InitOptions& options) {
  if (options.alone) {
    fail<ValueError>("init", "the option `alone` does not go with an MPI communicator");
  }
}

Startup start(const InitOptions& options, int* argc, char*** argv) {
  const Seconds timeout = startup_timeout(options);
  // One rank alone has no use for MPI, which is slow to start.
  const bool uses_mpi =
      !options.alone && !stays_alone() && (in_mpi_job() || options.comm == CommChoice::mpi);
  if (uses_mpi) join_mpi_job(timeout, argc, argv);
  return start_on(uses_mpi ? make_mpi_world_communicator(timeout)
                           : ThreadGroup({"localhost"}, timeout).communicator(0),
                  options, options.device_index, rank_on_host());
}

}  // namespace detail

Context init(const InitOptions& options) { return detail::start(options).context; }

Context init_from_transport(std::unique_ptr<Transport> transport, const InitOptions& options) {
  if (options.alone) {
    detail::fail<ValueError>("init", "the option `alone` does not go with a transport");
  }
  auto host =
      detail::make_custom_communicator(std::move(transport), detail::startup_timeout(options));
  return detail::start_on(std::move(host), options, options.device_index).context;
}

Context init(int& argc, char**& argv, const InitOptions& options) {
  return detail::start(options, &argc, &argv).context;
}

}  // namespace stridemesh
