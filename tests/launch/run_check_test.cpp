// `stridemesh run` is worth nothing unless it can say no.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stridemesh/launch/run_threads.h>
#include <stridemesh/tools/command/run_check.h>
#include <stridemesh/transform/creation.h>

namespace stridemesh::command {
namespace {

using ::testing::HasSubstr;

Reference bytes(const Reference::Numbers& shape, std::string values) {
  return Reference::from_row_major(shape, DType::uint8, std::move(values));
}

/// A right outcome: [[1, 2], [3, 4]] has gone from rows to columns.
RunOutcome right_outcome() {
  const ProcessMesh mesh(run_threads(2, [](const Context& ctx) { return ctx; })[0], {2});
  const auto report = [](const char* row, const char* column) {
    return RankReport{.view_checksum = bytes({2}, row).checksum(),
                      .result_checksum = bytes({2}, column).checksum(),
                      .gathered_checksum = bytes({4}, "\1\2\3\4").checksum()};
  };
  return {{Shard(0)},
          DistAttr(mesh, {2, 2}, {Shard(0)}),
          DistAttr(mesh, {2, 2}, {Shard(1)}),
          from_vector<std::uint8_t>({1, 2, 3, 4}, {2, 2}),
          {report("\1\2", "\1\3"), report("\3\4", "\2\4")}};
}

Verdict judge_after(void (*corrupt)(RunOutcome&)) {
  RunOutcome outcome = right_outcome();
  corrupt(outcome);
  return judge(outcome, bytes({2, 2}, "\1\2\3\4"));
}

TEST(RunCheck, NamesWhatIsWrong) {
  EXPECT_TRUE(judge_after([](RunOutcome&) {}).verified());
  EXPECT_EQ(judge_after([](RunOutcome& o) { o.gathered.data<std::uint8_t>()[2] = 9; }).values,
            "element (1, 0) is 9, not 3");
  EXPECT_THAT(judge_after([](RunOutcome& o) { o.gathered = reshape(o.gathered, {4}); }).values,
              HasSubstr("of shape (4,), not"));
  const auto swap_two_bytes = [](RunOutcome& o) {
    o.ranks[1].view_checksum = bytes({2}, "\4\3").checksum();
  };
  EXPECT_EQ(judge_after(swap_two_bytes).checksums, "rank 1 has a wrong shard of the view");
  EXPECT_EQ(judge_after([](RunOutcome& o) { ++o.ranks[0].result_checksum; }).checksums,
            "rank 0 has a wrong shard of the result");
  EXPECT_EQ(judge_after([](RunOutcome& o) { ++o.ranks[1].gathered_checksum; }).checksums,
            "rank 1 has gathered a wrong tensor");
}

}  // namespace
}  // namespace stridemesh::command
