// on_ranks(), and run_tests(), which starts the job that it runs in.

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <thread>
#include <tuple>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/comm/control.h>
#include <stridemesh/dist/comm/host_staged.h>
#include <stridemesh/dist/comm/mpi_communicator.h>
#include <stridemesh/dist/comm/mpi_world.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/launch/mpi_init.h>
#include <stridemesh/testing/ranks.h>

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;

constexpr int kThreadRanks = 8;

struct Job {
  std::optional<CommChoice> comm;  // Unset on threads.
  Device device;
  int rank = 0;
  int size = kThreadRanks;
  std::filesystem::path scratch;
  // What on_ranks() has done in the current test.
  bool ran_a_body = false;
  bool left_out_a_body = false;
  std::map<int, MPI_Comm> first_ranks;
  // NCCL takes half a second to start, so its contexts are used again.
  std::map<std::tuple<int, std::int64_t, double>, Context> nccl_contexts;
} job;

/// A barrier that leaves the cores to the ranks at work. After a failure the others may be waiting
/// for this rank elsewhere, so then it soon ends the job.
void wait_for_job(bool failed) {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
  for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), done == 0;) {
    if (failed && std::chrono::steady_clock::now() > deadline) MPI_Abort(MPI_COMM_WORLD, 1);
    std::this_thread::sleep_for(100us);
  }
}

std::vector<int> failed_ranks(bool failed) {
  wait_for_job(failed);
  const int own = failed ? job.rank : -1;
  std::vector<int> ranks(job.size);
  MPI_Allgather(&own, 1, MPI_INT, ranks.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::erase(ranks, -1);
  return ranks;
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

void on_threads(int ranks, const std::function<void(const Context&)>& body,
                const ThreadOptions& options) {
  // The first exception ends the other ranks too, and theirs would only hide it.
  std::atomic<bool> reported = false;
  const auto reporting_body = [&](const Context& context) {
    try {
      body(context);
    } catch (const std::exception& error) {
      if (!reported.exchange(true)) {
        ADD_FAILURE() << "exception " << name_rank(context.rank(), ranks) << ": " << error.what();
      }
      throw;
    }
  };
  try {
    run_threads(ranks, reporting_body, options);
  } catch (const std::exception&) {
    if (!reported) throw;
  }
}

void on_processes(int ranks, const std::function<void(const Context&)>& body,
                  const ThreadOptions& options) {
  MPI_Comm comm = first_ranks(ranks);
  try {
    if (comm != MPI_COMM_NULL) body(context_on(comm, ranks, options));
  } catch (const std::exception& error) {
    // Throwing on would take this rank alone out of the test, and out of step.
    ADD_FAILURE() << "exception " << name_rank(job.rank, ranks) << ": " << error.what();
  }
  wait_for_job(::testing::Test::HasFailure());
}

/// Keeps the ranks in step, tags failures, gives each test one verdict, and lets rank 0 speak.
class JobPrinter : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    name_ = detail::concat(test.test_suite_name(), ".", test.name());
    job.ran_a_body = false;
    job.left_out_a_body = false;
  }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed() || echoing_) return;
    say(detail::concat("[rank ", job.rank, "] ", name_, " failed at ",
                       result.file_name() != nullptr ? result.file_name() : "?", ":",
                       result.line_number(), "\n", result.message()));
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    const ::testing::TestResult& result = *test.result();
    const std::vector<int> failed = failed_ranks(result.Failed());
    if (!failed.empty()) {
      const std::string where =
          detail::concat(failed.size() > 1 ? "on ranks " : "on rank ", detail::abbreviate(failed));
      // So that rank 0's report file tells of the whole job.
      echoing_ = true;
      ADD_FAILURE() << "failed " << where;
      echoing_ = false;
      if (job.rank == 0) say(detail::concat("FAILED  ", name_, " ", where));
      return;
    }
    if (job.left_out_a_body && !job.ran_a_body) skip();
    if (job.rank != 0) return;
    say(detail::concat(result.Skipped() ? "skipped " : "ok      ", name_, " (",
                       result.elapsed_time(), " ms)"));
  }

  void OnTestIterationEnd(const ::testing::UnitTest& tests, int /*iteration*/) override {
    name_ = "the program";
    if (job.rank != 0) return;
    say(detail::concat(tests.successful_test_count(), " passed, ", tests.failed_test_count(),
                       " failed, ", tests.skipped_test_count(), " skipped, on ", job.size,
                       job.size > 1 ? " ranks" : " rank"));
  }

  static void skip() { GTEST_SKIP() << "it needs more ranks than the job has, or made-up hosts"; }

  static void say(const std::string& line) {
    std::printf("%s\n", line.c_str());
    std::fflush(stdout);
  }

  std::string name_ = "the program";
  bool echoing_ = false;
};

bool parse_flags(std::span<char*> flags, const std::function<Device()>& custom_device) {
  if (detail::in_mpi_job()) job.comm = CommChoice::mpi;
  for (const std::string_view flag : flags) {
    if (flag == "--comm=mpi") {
      job.comm = CommChoice::mpi;
    } else if (flag == "--comm=nccl") {
      job.comm = CommChoice::nccl;
      job.device = Device::cuda();
    } else if (flag == "--device=cpu" || flag == "--device=cuda") {
      job.device = flag == "--device=cpu" ? Device::cpu() : Device::cuda();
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
  const auto world = detail::make_mpi_world_communicator(detail::default_timeout());
  job.rank = world->rank();
  job.size = world->size();
  job.scratch =
      detail::broadcast_bytes(*world, "tests", 0, job.rank == 0 ? make_scratch_folder() : "");

  // --gtest_shuffle must give every rank the same order.
  int seed = ::testing::GTEST_FLAG(random_seed);
  if (seed == 0) seed = 1 + static_cast<int>(std::time(nullptr) % 99999);
  MPI_Bcast(&seed, 1, MPI_INT, 0, MPI_COMM_WORLD);
  ::testing::GTEST_FLAG(random_seed) = seed;
  if (job.rank == 0 && ::testing::GTEST_FLAG(shuffle)) std::printf("shuffled by seed %d\n", seed);

  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  if (job.rank != 0) delete listeners.Release(listeners.default_xml_generator());
  listeners.Append(new JobPrinter);
  int status = RUN_ALL_TESTS();
  job.nccl_contexts.clear();
  MPI_Allreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  return status;
}

}  // namespace

int run_tests(int argc, char** argv, const std::function<Device()>& custom_device) {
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
    job.ran_a_body = true;
    on_processes(ranks, traced_body, options);
  } else {
    job.left_out_a_body = true;
  }
}

int ranks_available() { return job.size; }
bool under_mpirun() { return job.comm.has_value(); }

std::filesystem::path scratch_folder() {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  std::filesystem::path folder = job.scratch / test->test_suite_name() / test->name();
  std::filesystem::create_directories(folder);
  return folder;
}

}  // namespace stridemesh::test
