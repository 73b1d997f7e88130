// on_ranks(), and run_tests(), which starts the job that it runs in.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <tuple>
#include <utility>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/host_staged.h>
#include <stridemesh/dist/transport/mpi_communicator.h>
#include <stridemesh/dist/transport/mpi_session.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/dist/transport/shared_memory_communicator.h>
#include <stridemesh/launch/mpi_init.h>
#include <stridemesh/testing/mpi_comm.h>
#include <stridemesh/testing/mpi_listener.h>
#include <stridemesh/testing/ranks.h>

namespace stridemesh::test {
namespace {

constexpr int kThreadRanks = 8;
/// In the error of a rank that waited for one that failed or skipped.
constexpr std::string_view kHasLeft = " has left the test's body";

struct Job {
  std::optional<CommChoice> comm;  // Unset on threads.
  Device device;
  int rank = 0;
  int size = kThreadRanks;
  std::filesystem::path scratch;
  detail::JobListener* listener = nullptr;  // GoogleTest owns it.
  MPI_Comm of_body = MPI_COMM_NULL;
  std::map<int, MPI_Comm> first_ranks;
  // NCCL takes half a second to start, so its contexts are used again.
  std::map<std::tuple<int, std::int64_t, double>, Context> nccl_contexts;
} job;

/// After a body that some rank has left halfway. The old communicators are not freed: what is left
/// in them could turn up in the next ones.
void start_afresh(const std::optional<Context>& used) {
  if (used) used->state().comm().abort("the test has ended");
  for (const auto& [key, context] : job.nccl_contexts) {
    context.state().comm().abort("the test has ended");
  }
  job.nccl_contexts.clear();
  job.first_ranks.clear();
}

MPI_Comm first_ranks(int count) {
  const auto [entry, is_new] = job.first_ranks.try_emplace(count, MPI_COMM_NULL);
  if (is_new) {
    MPI_Comm_split(MPI_COMM_WORLD, job.rank < count ? 0 : MPI_UNDEFINED, job.rank, &entry->second);
  }
  return entry->second;
}

Context context_on(MPI_Comm comm, int ranks, const ThreadOptions& options) {
  if (options.device.type != DeviceType::cuda) {
    auto host = detail::make_mpi_communicator(comm, options.context.timeout);
    if (options.context.direct_copies) {
      host = detail::with_shared_memory(std::move(host), options.context.timeout);
    }
    return detail::make_context(detail::with_host_staging(std::move(host)), options.device,
                                options.context);
  }
  const InitOptions init_options{DeviceChoice::cuda, *job.comm, options.context};
  if (job.comm != CommChoice::nccl) return init_from_mpi(comm, init_options);
  const std::tuple key(ranks, options.context.staging_bytes, options.context.timeout.count());
  if (!job.nccl_contexts.contains(key)) {
    job.nccl_contexts.emplace(key, init_from_mpi(comm, init_options));
  }
  job.nccl_contexts.at(key).reset_stats();
  return job.nccl_contexts.at(key);
}

std::string name_rank(int rank, int ranks) {
  return detail::concat("on rank ", rank, " of ", ranks);
}

/// In a catch block.
void report_exception(int rank, int ranks) {
  try {
    throw;
  } catch (const ::testing::AssertionException&) {  // It has been reported.
  } catch (const std::exception& error) {
    ADD_FAILURE() << "exception " << name_rank(rank, ranks) << ": " << error.what();
  } catch (...) {
    ADD_FAILURE() << "exception of an unknown type " << name_rank(rank, ranks);
  }
}

void on_threads(int ranks, const std::function<void(const Context&)>& body,
                const ThreadOptions& options) {
  // The first exception ends the other ranks too, and theirs would only hide it.
  std::atomic<bool> reported = false;
  const auto reporting_body = [&](const Context& context) {
    try {
      body(context);
    } catch (const CommError&) {
      // A rank that skips leaves the others waiting in vain, which is no failure.
      if (!reported.exchange(true) && !::testing::Test::IsSkipped()) {
        report_exception(context.rank(), ranks);
      }
      throw;
    } catch (...) {
      if (!reported.exchange(true)) report_exception(context.rank(), ranks);
      throw;
    }
  };
  try {
    run_threads(ranks, reporting_body, options);
  } catch (...) {
    if (!reported) throw;
  }
}

/// Nothing is thrown on, which would take this rank alone out of the test.
std::optional<Context> run_body(MPI_Comm comm, int ranks,
                                const std::function<void(const Context&)>& body,
                                const ThreadOptions& options) {
  std::optional<Context> context;
  job.of_body = comm;
  try {
    context = context_on(comm, ranks, options);
    body(*context);
    context->state().comm();  // A handle that the body has kept may still be at work.
  } catch (const CommError& error) {
    const std::string_view text = error.what();
    if (text.find(kHasLeft) == std::string_view::npos) report_exception(job.rank, ranks);
  } catch (...) {
    report_exception(job.rank, ranks);
  }
  job.of_body = MPI_COMM_NULL;
  if (context && job.listener->has_results()) {
    context->state().comm().abort(detail::concat("rank ", job.rank, kHasLeft));
  }
  return context;
}

void on_processes(int ranks, const std::function<void(const Context&)>& body,
                  const ThreadOptions& options) {
  if (!job.listener->sync_at_body()) return;
  MPI_Comm comm = first_ranks(ranks);
  const std::optional<Context> context =
      comm != MPI_COMM_NULL ? run_body(comm, ranks, body, options) : std::nullopt;
  job.listener->sync_at_body();
  if (job.listener->any_had_results()) start_afresh(context);
}

bool parse_flags(std::span<char*> flags, const std::function<Device()>& custom_device) {
  if (detail::in_mpi_job()) job.comm = CommChoice::mpi;
  constexpr std::string_view kDeviceFlag = "--device=";
  for (const char* typed : flags) {
    const std::string flag = detail::folded(typed);
    const auto device = flag.starts_with(kDeviceFlag)
                            ? detail::match_device(flag.substr(kDeviceFlag.size()))
                            : std::nullopt;
    if (flag == "--comm=mpi") {
      job.comm = CommChoice::mpi;
    } else if (flag == "--comm=nccl") {
      job.comm = CommChoice::nccl;
      job.device = Device::cuda();
    } else if (device && device->index.value_or(0) == 0) {
      job.device = {device->type, 0};
    } else if (flag == "--device=custom" && custom_device) {
      job.device = custom_device();
    } else {
      return false;
    }
  }
  return job.comm != CommChoice::nccl || job.device.type == DeviceType::cuda;
}

std::string make_scratch_folder() {
  std::string path = std::filesystem::temp_directory_path() / "stridemesh-tests-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) detail::fail<IoError>("tests", "cannot create ", path);
  return path;
}

int run_as_job() {
  job.listener = new detail::JobListener;
  detail::Communicator& world = job.listener->world();
  job.rank = world.rank();
  job.size = world.size();
  job.scratch =
      detail::broadcast_bytes(world, "tests", 0, job.rank == 0 ? make_scratch_folder() : "");

  // --gtest_shuffle must give every rank the same order.
  int seed = ::testing::GTEST_FLAG(random_seed);
  if (seed == 0) seed = 1 + static_cast<int>(std::time(nullptr) % 99999);
  MPI_Bcast(&seed, 1, MPI_INT, 0, MPI_COMM_WORLD);
  ::testing::GTEST_FLAG(random_seed) = seed;
  if (job.rank == 0 && ::testing::GTEST_FLAG(shuffle)) std::printf("shuffled by seed %d\n", seed);

  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  if (job.rank != 0) delete listeners.Release(listeners.default_xml_generator());
  listeners.Append(job.listener);
  int status = RUN_ALL_TESTS();
  job.nccl_contexts.clear();
  MPI_Allreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  // All are here, so the contexts that tests have broken are no reason for mpirun to kill the job.
  detail::forgive_failures();
  return status;
}

int run_with_flags(int argc, char** argv, const std::function<Device()>& custom_device) {
  ::testing::InitGoogleMock(&argc, argv);
  if (!parse_flags({argv + 1, argv + argc}, custom_device)) {
    std::printf("usage: %s [--comm=mpi|nccl] [--device=cpu|cuda%s] [GoogleTest's flags]\n", argv[0],
                custom_device ? "|custom" : "");
    return std::find(argv, argv + argc, std::string_view("--help")) != argv + argc ? 0 : 2;
  }
  if (job.device.type == DeviceType::cuda && device_count(DeviceType::cuda) == 0) {
    std::puts("skipped: there is no GPU");
    return 0;
  }
  setenv("STRIDEMESH_TIMEOUT", "60", /*replace=*/0);
  if (!under_mpirun()) job.scratch = make_scratch_folder();
  const int status = under_mpirun() ? run_as_job() : RUN_ALL_TESTS();
  if (job.rank == 0) std::filesystem::remove_all(job.scratch);
  return status;
}

}  // namespace

int run_tests(int argc, char** argv, const std::function<Device()>& custom_device) {
  try {
    return run_with_flags(argc, argv, custom_device);
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

void on_ranks(int ranks, const std::function<void(const Context&)>& body, ThreadOptions options) {
  if (ranks < 1) detail::fail<ValueError>("on_ranks", "needs at least 1 rank, not ", ranks);
  if (options.device.is_cpu()) options.device = job.device;
  const auto traced_body = [&](const Context& context) {
    SCOPED_TRACE(name_rank(context.rank(), ranks));
    body(context);
  };
  if (!under_mpirun()) {
    on_threads(ranks, traced_body, options);
  } else if (ranks <= job.size && options.hosts.empty()) {
    job.listener->note_body(/*has_run=*/true);
    on_processes(ranks, traced_body, options);
  } else {
    job.listener->note_body(/*has_run=*/false);
  }
}

int ranks_available() { return job.size; }
bool under_mpirun() { return job.comm.has_value(); }

MPI_Comm mpi_comm() {
  return job.of_body != MPI_COMM_NULL || !under_mpirun() ? job.of_body : MPI_COMM_WORLD;
}

std::filesystem::path scratch_folder() {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  std::filesystem::path folder = job.scratch / test->test_suite_name() / test->name();
  std::filesystem::create_directories(folder);
  return folder;
}

}  // namespace stridemesh::test
