// Tests that run on threads and under mpirun. The kit brings main().

#include <stridemesh/stridemesh.h>
#include <stridemesh/testing/testing.h>

namespace sm = stridemesh;

TEST(Flip, ReversesAShardedDimOnAnyNumberOfRanks) {
  sm::test::on_ranks(sm::test::ranks_available(), [](const sm::Context& ctx) {
    const sm::ProcessMesh mesh(ctx, {ctx.world_size()});
    const sm::DistTensor x = sm::distribute(sm::arange(4), mesh, {sm::Shard(0)});
    EXPECT_THAT(sm::flip(x, {0}), sm::test::equals_tensor(sm::from_vector<long>({3, 2, 1, 0})));
  });
}

TEST(Reshard, GivesEveryReplicaTheSameValues) {
  sm::test::on_ranks(4, [](const sm::Context& ctx) {
    const sm::ProcessMesh mesh(ctx, {2, 2});
    const sm::DistTensor x = sm::full({6}, 0.1, mesh, {sm::Shard(0), sm::Partial()});
    const sm::DistTensor y = sm::reshard(x, {sm::Replicate(), sm::Replicate()});
    EXPECT_THAT(y, sm::test::replicas_agree());
    EXPECT_THAT(y,
                sm::test::near_tensor(sm::full({6}, 0.1, sm::DType::float64), {.relative = 1e-7}));
  });
}
