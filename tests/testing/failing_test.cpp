// Tests that fail on purpose. failures_test.py runs them, and checks what the kit reports.

#include <stdexcept>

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

TEST(DISABLED_Failing, Never) {
  on_ranks(3, [](const Context& ctx) { EXPECT_EQ(ctx.world_size(), 3); });
}

}  // namespace
}  // namespace stridemesh::test
