// on_ranks(), and the main() of the tests that use it.

#include <cstdio>
#include <cstdlib>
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

#include "support/ranks.h"

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;

constexpr int kThreadRanks = 8;

struct Job {
  std::optional<CommChoice> comm;  // Unset on threads.
  bool cuda = false;
  int rank = 0;
  int size = kThreadRanks;
  std::filesystem::path scratch;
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

void on_processes(int ranks, const std::function<void(const Context&)>& body,
                  const ThreadOptions& options) {
  MPI_Comm comm = first_ranks(ranks);
  try {
    if (comm != MPI_COMM_NULL) body(context_on(comm, ranks, options));
  } catch (const std::exception& error) {
    // Throwing on would take this rank alone out of the test, and out of step.
    ADD_FAILURE() << "exception: " << error.what();
  }
  wait_for_job(::testing::Test::HasFailure());
}

/// Keeps the ranks in step, tags failures, and lets rank 0 speak for the job.
class JobPrinter : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    name_ = detail::concat(test.test_suite_name(), ".", test.name());
  }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::printf("[rank %d] %s failed at %s:%d\n%s\n", job.rank, name_.c_str(),
                result.file_name() != nullptr ? result.file_name() : "?", result.line_number(),
                result.message());
    std::fflush(stdout);
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    wait_for_job(test.result()->Failed());
    int failed = test.result()->Failed() ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (job.rank != 0) return;
    const char* verdict = test.result()->Skipped() ? "skipped" : "ok";
    std::printf("%-7s %s (%lld ms)\n", failed != 0 ? "FAILED" : verdict, name_.c_str(),
                static_cast<long long>(test.result()->elapsed_time()));
    std::fflush(stdout);
  }

  std::string name_;
};

bool parse_flags(std::span<char*> flags) {
  for (const std::string_view flag : flags) {
    if (flag == "--comm=mpi" || flag == "--comm=nccl") {
      job.comm = flag == "--comm=mpi" ? CommChoice::mpi : CommChoice::nccl;
      job.cuda = job.cuda || job.comm == CommChoice::nccl;
    } else if (flag == "--device=cuda") {
      job.cuda = true;
    } else {
      return false;
    }
  }
  return true;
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

  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new JobPrinter);
  int status = RUN_ALL_TESTS();
  job.nccl_contexts.clear();
  MPI_Allreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  return status;
}

int run_tests(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  if (!parse_flags({argv + 1, argv + argc})) {
    std::puts("usage: dist_tests [--comm=mpi|--comm=nccl] [--device=cuda] [GoogleTest's flags]");
    return 2;
  }
  if (job.cuda && device_count(DeviceType::cuda) == 0) {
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

void on_ranks(int ranks, const std::function<void(const Context&)>& body, ThreadOptions options) {
  if (job.cuda && options.device.is_cpu()) options.device = Device::cuda();
  const auto traced_body = [&](const Context& context) {
    SCOPED_TRACE(detail::concat("on rank ", context.rank(), " of ", ranks));
    body(context);
  };
  if (!under_mpirun()) {
    run_threads(ranks, traced_body, options);
  } else if (ranks <= job.size && options.hosts.empty()) {
    on_processes(ranks, traced_body, options);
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

int main(int argc, char** argv) { return stridemesh::test::run_tests(argc, argv); }
