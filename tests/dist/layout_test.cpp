#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/dry_run.h>
#include <stridemesh/dist/plan/common_runs.h>

#include "fixtures.h"

namespace stridemesh::test {
namespace {

Context job_of(int ranks) { return detail::detached_context(0, ranks, ranks); }

Ints rows_by_rank(const DistAttr& attr) {
  Ints rows;
  for (const int rank : attr.mesh().ranks()) rows.push_back(attr.local_shape(rank)[0]);
  return rows;
}

TEST(Layout, ShardsLikePyTorch) {
  const Context ctx = job_of(4);
  const ProcessMesh line(ctx, {4});
  const ProcessMesh square(ctx, {2, 2});
  EXPECT_EQ(rows_by_rank({line, {10}, {Shard(0)}}), (Ints{3, 3, 3, 1}));
  EXPECT_EQ(rows_by_rank({line, {5}, {Shard(-1)}}), (Ints{2, 2, 1, 0}));
  EXPECT_EQ(rows_by_rank({square, {10}, {Shard(0), Shard(0)}}), (Ints{3, 2, 3, 2}));
  EXPECT_EQ(rows_by_rank({square, {10}, {Shard(0, {3, 7}), Shard(0)}}), (Ints{2, 1, 4, 3}));
  EXPECT_EQ(rows_by_rank({square, {10}, {Shard(0), Shard(0, {1, 0, 4, 5})}}), (Ints{1, 0, 4, 5}));
}

TEST(Layout, RefusesBadMeshes) {
  const Context ctx = job_of(4);
  EXPECT_REFUSED(ValueError, "2x3 mesh needs 6 ranks, but the job has 4", ProcessMesh(ctx, {2, 3}));
  EXPECT_REFUSED(ValueError, "rank 1 is named twice", ProcessMesh(ctx, {2}, {}, {{1, 1}}));
  EXPECT_REFUSED(ValueError, "rank 4 is not among", ProcessMesh(ctx, {2}, {}, {{1, 4}}));
  EXPECT_REFUSED(ValueError, "two axes are named 'a'", ProcessMesh(ctx, {2, 2}, {"a", "a"}));
  EXPECT_REFUSED(ValueError, "at least one rank", ProcessMesh(ctx, {-2, -2}));
  EXPECT_TRUE(ProcessMesh(ctx, {2, 2}) == ProcessMesh(ctx, {2, 2}, {"dp", "tp"}));
  EXPECT_FALSE(ProcessMesh(ctx, {4}) == ProcessMesh(ctx, {4}, {}, {{0, 1, 3, 2}}));
}

TEST(Layout, ParsesAndPrintsPlacements) {
  const Placements all{Shard(1, {3, 0, 4}), Replicate(), Partial(), Partial("max"), Shard(-1)};
  EXPECT_EQ(to_string(all), "S1[3,0,4],R,P,Pmax,S-1");
  EXPECT_TRUE(parse_placements("S1[3, 0, 4], R, P, Pmax, S-1") == all);
  for (const char* bad : {"", "S", "S0,", "S0[1", "X", "R R"}) {
    EXPECT_REFUSED(ValueError, "cannot read", parse_placements(bad));
  }
  EXPECT_EQ(parse_placements("Pavg"), Placements{Partial("avg")});
  EXPECT_REFUSED(ValueError, "unknown reduce op 'mean'", parse_placements("Pmean"));
}

TEST(Layout, PrintsWhoHoldsWhatOnOneLine) {
  const ProcessMesh mesh(job_of(4), {2, 2}, {"dp", "tp"});
  const DistTensor x = empty({10, 4}, mesh, {Shard(0), Replicate()});
  EXPECT_EQ(to_string(flip(x, {0}).dist_attr()),
            "(10, 4) on mesh(dp=2, tp=2): dim 0 over dp as 5:10|0:5, same on tp");
  EXPECT_EQ(to_string(x[7].dist_attr()), "(4,) on mesh(dp=2, tp=2): only at dp=1, same on tp");
  EXPECT_EQ(to_string(flatten(empty({3, 4}, mesh, {Partial("max"), Shard(1)})).dist_attr()),
            "(12,) on mesh(dp=2, tp=2): dim 0 over tp as 0:2|2:4 of every 4, partial max over dp");
}

TEST(Layout, GivesPlacementsBackWhereTheyCanSayIt) {
  const ProcessMesh mesh(job_of(4), {2, 2});
  const DistTensor x = empty({10, 4}, mesh, {Shard(0), Shard(1)});
  const auto spelled = [](const DistTensor& t) {
    const std::optional<Placements> placements = t.dist_attr().placements();
    return placements ? to_string(*placements) : "none";
  };
  EXPECT_EQ(spelled(x), "S0,S1");
  EXPECT_EQ(spelled(transpose(x)), "S1,S0");
  EXPECT_EQ(spelled(x[Slice(3, {})]), "S0[2,5],S1");
  EXPECT_EQ(spelled(flip(x, {0})), "none");
  EXPECT_EQ(spelled(x[2]), "none");
  EXPECT_EQ(spelled(diagonal(x)), "none");
  EXPECT_EQ(spelled(flatten(x)), "none");
  EXPECT_TRUE(view(flatten(x), {10, 4}).dist_attr() == x.dist_attr());
  EXPECT_EQ(DistAttr(mesh, {4}, {Replicate(), Shard(0)}).replicas(3), (std::vector{1, 3}));
}

TEST(Layout, GivesPlacementsBackOnAMeshAxisOfOneRank) {
  const DistTensor x = empty({8, 4}, ProcessMesh(job_of(4), {4, 1}), {Shard(0), Shard(1)});
  EXPECT_EQ(to_string(flatten(x).dist_attr().placements().value()), "S0,R");
}

TEST(CommonRuns, StayFewForLongStripesOfTwoPeriods) {
  const detail::DryRun dry(2, 2);
  const ProcessMesh mesh(dry.context(), {2});
  constexpr std::int64_t kPeriods = 1'000'000'000;
  const auto stripes = [&](std::int64_t period, int rank) {
    return flatten(empty({12 / period * kPeriods, period}, mesh, {Shard(1)}))
        .dist_attr()
        .held(rank, 0);
  };
  // Of every 12 indices, the first has 0, 1, 2, 6, 7, 8 and the second 2, 3, 6, 7, 10, 11.
  EXPECT_LE(detail::common_runs(stripes(6, 0), stripes(4, 1), true).size(), 4U);
  EXPECT_EQ(detail::count_common(stripes(6, 0), stripes(4, 1)), 3 * kPeriods);
}

TEST(DryRun, CountsAHugeJobWithoutAllocatingIt) {
  const detail::DryRun dry(16384, 8);
  const ProcessMesh mesh(dry.context(), {128, 128});
  const DistTensor x = empty({1 << 20, 1 << 20}, mesh, {Shard(0), Shard(1)}, DType::bfloat16);
  reshard(x, {Shard(1), Shard(0)});
  reshard(x, {Replicate(), Shard(1)});
  ASSERT_EQ(dry.moves().size(), 2U);
  // Ranks on the mesh's diagonal keep their block, and the others swap theirs.
  EXPECT_EQ(dry.moves()[0].messages, 16384 - 128);
  EXPECT_EQ(dry.moves()[0].bytes, x.nbytes() / 128 * 127);
  EXPECT_EQ(dry.moves()[1].collective, "all-gather");
  EXPECT_EQ(dry.moves()[1].bytes, x.nbytes() * 127);
}

TEST(Context, IsNotKeptAliveByItsCachedPlans) {
  const Context owner = job_of(1);
  const auto uses = std::make_shared<int>();
  {
    const Context counted(std::shared_ptr<detail::ContextState>(uses, &owner.state()));
    reshard(zeros({4}, ProcessMesh(counted, {1}), {Shard(0)}), {Replicate()});
  }
  EXPECT_EQ(uses.use_count(), 1);
}

}  // namespace
}  // namespace stridemesh::test
