#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/mpi_session.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/testing/mpi_listener.h>

namespace stridemesh::detail {
namespace {

using ::testing::TestPartResult;

void say(const std::string& line) {
  std::printf("%s\n", line.c_str());
  std::fflush(stdout);
}

// The macro returns from the function that it stands in.
void skip(const std::string& reason) { GTEST_SKIP() << reason; }

}  // namespace

JobListener::JobListener()
    : world_(make_mpi_world_communicator(default_timeout())),
      barriers_(duplicate(MPI_COMM_WORLD, default_timeout())) {}

/// A barrier that leaves the cores to the ranks at work, who may take any time.
void JobListener::wait_for_all() const {
  using namespace std::chrono_literals;
  // Every wait in the library has ended by then. One in the test's own MPI calls never would.
  const auto deadline = deadline_after(default_timeout() + 10s);
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(barriers_, &barrier);
  for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), done == 0;) {
    if (has_results() && std::chrono::steady_clock::now() > deadline) {
      say(concat("[rank ", world_->rank(), "] ends the job: the others are stuck in ", name_));
      abort_job(1);
    }
    std::this_thread::sleep_for(100us);
  }
}

void JobListener::take_results(int rank, const std::string& message) {
  std::istringstream results(message.substr(1));
  int type = 0;
  int line = 0;
  std::string file;
  for (std::string text; results >> type >> line >> std::quoted(file) >> std::quoted(text);) {
    any_had_results_ = true;
    if (type != TestPartResult::kSkip) failed_ranks_.insert(rank);
    if (rank == world_->rank()) continue;
    text = concat("[rank ", rank, "] ", text);
    is_echoing_ = true;
    if (type == TestPartResult::kSkip) {
      skip(text);
    } else if (type == TestPartResult::kFatalFailure) {
      GTEST_FAIL_AT(file.c_str(), line) << text;
    } else {
      ADD_FAILURE_AT(file.c_str(), line) << text;
    }
    is_echoing_ = false;
  }
}

bool JobListener::sync(Place place) {
  while (true) {
    wait_for_all();
    const std::string own = static_cast<char>(place) + std::exchange(results_, {});
    const std::vector<std::string> messages = all_gather_bytes(*world_, "tests", own);
    any_had_results_ = false;
    Place innermost = place;
    Place outermost = place;
    for (int rank = 0; rank < world_->size(); ++rank) {
      innermost = std::min(innermost, static_cast<Place>(messages[rank].front()));
      outermost = std::max(outermost, static_cast<Place>(messages[rank].front()));
      take_results(rank, messages[rank]);
    }
    if (innermost == place) return outermost == place;
  }
}

bool JobListener::sync_at_body() {
  if (sync(Place::body)) return true;
  if (!::testing::Test::HasFailure() && !::testing::Test::IsSkipped()) {
    ADD_FAILURE() << "rank " << world_->rank() << " calls on_ranks, but another has left the test; "
                  << "all ranks must make the same calls";
  }
  return false;
}

void JobListener::OnTestStart(const ::testing::TestInfo& test) {
  name_ = concat(test.test_suite_name(), ".", test.name());
  failed_ranks_.clear();
  ran_a_body_ = false;
  left_out_a_body_ = false;
}

void JobListener::OnTestPartResult(const TestPartResult& result) {
  if (result.passed() || is_echoing_) return;
  const char* file = result.file_name() != nullptr ? result.file_name() : "?";
  std::ostringstream entry;
  entry << result.type() << ' ' << result.line_number() << ' ' << std::quoted(file) << ' '
        << std::quoted(result.message()) << ' ';
  results_ += entry.str();
  if (!result.failed()) return;
  say(concat("[rank ", world_->rank(), "] ", name_, " failed at ", file, ":", result.line_number(),
             "\n", result.message()));
}

void JobListener::OnTestEnd(const ::testing::TestInfo& test) {
  sync(Place::test_end);
  const ::testing::TestResult& result = *test.result();
  if (left_out_a_body_ && !ran_a_body_ && result.Passed()) {
    is_echoing_ = true;
    skip("it needs more ranks than the job has, or made-up hosts");
    is_echoing_ = false;
  }
  const std::string name = std::exchange(name_, test.test_suite_name());
  if (world_->rank() != 0) return;
  if (result.Failed()) {
    const std::vector ranks(failed_ranks_.begin(), failed_ranks_.end());
    say(concat("FAILED  ", name, ranks.size() > 1 ? " on ranks " : " on rank ", abbreviate(ranks)));
  } else {
    say(concat(result.Skipped() ? "skipped " : "ok      ", name, " (", result.elapsed_time(),
               " ms)"));
  }
}

void JobListener::OnTestSuiteEnd(const ::testing::TestSuite& /*suite*/) {
  sync(Place::suite_end);
  name_ = "the program";
}

void JobListener::OnEnvironmentsTearDownEnd(const ::testing::UnitTest& /*tests*/) {
  sync(Place::program_end);
}

void JobListener::OnTestIterationEnd(const ::testing::UnitTest& tests, int /*iteration*/) {
  if (world_->rank() != 0) return;
  say(concat(tests.successful_test_count(), " passed, ", tests.failed_test_count(), " failed, ",
             tests.skipped_test_count(), " skipped, on ", world_->size(),
             world_->size() > 1 ? " ranks" : " rank"));
}

}  // namespace stridemesh::detail
