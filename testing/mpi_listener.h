#pragma once

// Keeps the processes of a job in step, whichever way each takes through a test.

#include <memory>
#include <set>
#include <string>

#include <gtest/gtest.h>
#include <mpi.h>

#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

/// Gives all ranks each other's failures and skips, so that a test has one verdict and rank 0's
/// report tells of the whole job. Rank 0 prints the verdicts.
class JobListener : public ::testing::EmptyTestEventListener {
 public:
  /// All ranks of the job make it together.
  JobListener();

  Communicator& world() const { return *world_; }

  /// Waits for all ranks at a body's start or end. Returns false if one has left the test instead.
  bool sync_at_body();
  /// Whether this rank has failed or skipped since the last sync.
  bool has_results() const { return !results_.empty(); }

  /// Whether any rank had, at the last sync.
  bool any_had_results() const { return any_had_results_; }

  void note_body(bool has_run) { (has_run ? ran_a_body_ : left_out_a_body_) = true; }

 private:
  /// From the inside out. A rank that an ASSERT or an exception takes further out waits there, and
  /// syncs with the others until they have come as far.
  enum class Place : char { body, test_end, suite_end, program_end };

  bool sync(Place place);
  void wait_for_all() const;
  void take_results(int rank, const std::string& message);

  void OnTestStart(const ::testing::TestInfo& test) override;
  void OnTestPartResult(const ::testing::TestPartResult& result) override;
  void OnTestEnd(const ::testing::TestInfo& test) override;
  void OnTestSuiteEnd(const ::testing::TestSuite& suite) override;
  void OnEnvironmentsTearDownEnd(const ::testing::UnitTest& tests) override;
  void OnTestIterationEnd(const ::testing::UnitTest& tests, int iteration) override;

  std::unique_ptr<Communicator> world_;
  MPI_Comm barriers_ = MPI_COMM_NULL;  // Apart from whatever the tests do on MPI_COMM_WORLD.
  std::string results_;
  bool any_had_results_ = false;
  bool is_echoing_ = false;

  // Of the current test.
  std::string name_ = "the program";
  std::set<int> failed_ranks_;
  bool ran_a_body_ = false;
  bool left_out_a_body_ = false;
};

}  // namespace stridemesh::detail
