// Tests that fail on purpose. failures_test.py runs them, and checks what the kit reports.

#include <array>
#include <stdexcept>

#include <stridemesh/stridemesh.h>
#include <stridemesh/testing/mpi_comm.h>
#include <stridemesh/testing/testing.h>

namespace stridemesh::test {
namespace {

TEST(DISABLED_Failing, OnOneRank) {
  on_ranks(3, [](const Context& ctx) { EXPECT_NE(ctx.rank(), 2); });
}

TEST(DISABLED_Failing, ByAnException) {
  on_ranks(3, [](const Context& ctx) {
    if (ctx.rank() == 1) throw std::runtime_error("out of luck");
  });
}

TEST(DISABLED_Failing, WhileTheOthersWait) {
  on_ranks(2, [](const Context& ctx) {
    ASSERT_EQ(ctx.rank(), 0);
    ctx.barrier();
  });
}

TEST(DISABLED_Failing, WhereThereAreFourRanks) {
  on_ranks(4, [](const Context& /*ctx*/) { ADD_FAILURE(); });
}

TEST(DISABLED_Failing, ByAnExceptionWhileTheOthersWait) {
  on_ranks(3, [](const Context& ctx) {
    if (ctx.rank() == 2) throw 42;
    gather(zeros({1 << 20}, ProcessMesh(ctx, {3}), {Shard(0)}));
  });
}

int rank_in_job() {
  int rank = 0;
  if (under_mpirun()) MPI_Comm_rank(mpi_comm(), &rank);
  return rank;
}

TEST(DISABLED_Failing, BeforeItsBodies) {
  ASSERT_NE(rank_in_job(), 1) << "left early";
  for (int i = 0; i < 2; ++i) on_ranks(3, [](const Context& ctx) { ctx.barrier(); });
}

TEST(DISABLED_Failing, ByLeavingOutABody) {
  if (rank_in_job() == 0) on_ranks(3, [](const Context& ctx) { ctx.barrier(); });
}

TEST(DISABLED_Failing, NotButSkipsOnOneRank) {
  on_ranks(3, [](const Context& ctx) {
    if (ctx.rank() == 1) GTEST_SKIP() << "not \"today\"";
    ctx.barrier();
  });
}

TEST(Kit, GivesTheCommunicatorOfABodysRanks) {
  on_ranks(2, [](const Context& ctx) {
    if (!under_mpirun()) {
      EXPECT_EQ(mpi_comm(), MPI_COMM_NULL);
      return;
    }
    std::array ranks{-1, -1, -1};
    const int own = ctx.rank();
    MPI_Allgather(&own, 1, MPI_INT, ranks.data(), 1, MPI_INT, mpi_comm());
    EXPECT_THAT(ranks, ::testing::ElementsAre(0, 1, -1));
  });
  EXPECT_EQ(mpi_comm(), under_mpirun() ? MPI_COMM_WORLD : MPI_COMM_NULL);
}

TEST(DISABLED_Failing, Never) {
  on_ranks(3, [](const Context& ctx) { EXPECT_EQ(ctx.world_size(), 3); });
}

}  // namespace
}  // namespace stridemesh::test
