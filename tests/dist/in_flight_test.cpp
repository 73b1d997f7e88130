// Sources and targets that are touched before wait().

#include <latch>

#include <gmock/gmock.h>

#include "dist/fixtures.h"

namespace stridemesh::test {
namespace {

using ::testing::Each;

/// Rank 1 starts its move only after rank 0 has run `early`, and is about to run `late`.
void beside_a_move(
    const std::function<void(const DistTensor& source, const DistTensor& target)>& early,
    const std::function<void(const DistTensor& source, const DistTensor& target)>& late) {
  for (ThreadOptions options : {ThreadOptions(), on_test_device()}) {
    options.context.staging_bytes = 64;
    std::latch started(1);
    run_threads(
        2,
        [&](const Context& ctx) {
          const ProcessMesh mesh(ctx, {2});
          const DistTensor source = ones({2, 64}, mesh, {Shard(1)});
          const DistTensor target = zeros({2, 64}, mesh, {Replicate()});
          if (ctx.rank() == 1) started.wait();
          CopyHandle handle = copy_many_async_({target[0]}, {source[0]});
          early(source, target);
          if (ctx.rank() == 0) started.count_down();
          late(source, target);
          handle.wait();
        },
        options);
  }
}

void do_nothing(const DistTensor& /*source*/, const DistTensor& /*target*/) {}

TEST(InFlight, AWriteToASourceDoesNotGetIntoTheTarget) {
  using Write = void (*)(const DistTensor&);
  for (const Write write : std::vector<Write>{
           [](const DistTensor& x) { x += 1; }, [](const DistTensor& x) { fill_(x.local(), 2); },
           [](const DistTensor& x) { index_put_(x, {arange(2)}, 2); }}) {
    beside_a_move(do_nothing, [&](const DistTensor& source, const DistTensor& target) {
      write(source);
      EXPECT_THAT(values_of(source), Each(2));
      EXPECT_THAT(values_of(target[0]), Each(1));
    });
  }
}

TEST(InFlight, ATargetIsReadAndWrittenAfterTheMove) {
  beside_a_move(do_nothing, [](const DistTensor& /*source*/, const DistTensor& target) {
    EXPECT_THAT(to_vector<int>(target.local()[0]), Each(1));
  });
  beside_a_move(do_nothing, [](const DistTensor& /*source*/, const DistTensor& target) {
    EXPECT_THAT(values_of(target[0] * 3), Each(3));
  });
  beside_a_move(do_nothing, [](const DistTensor& /*source*/, const DistTensor& target) {
    target[0] = 5;
    target.context().barrier();
    EXPECT_THAT(values_of(target[0]), Each(5));
  });
  beside_a_move(do_nothing, [](const DistTensor& /*source*/, const DistTensor& target) {
    EXPECT_THAT(values_of(reshard_async(target[0], {Shard(0)}).wait()), Each(1));
  });
}

TEST(InFlight, OtherOpsDoNotWait) {
  const auto early = [](const DistTensor& source, const DistTensor& target) {
    source[1] += source[0];
    target[1] = 7;
  };
  beside_a_move(early, [](const DistTensor& source, const DistTensor& target) {
    EXPECT_THAT(values_of(source[1]), Each(2));
    EXPECT_THAT(values_of(target[1] + target[0]), Each(8));
  });
}

}  // namespace
}  // namespace stridemesh::test
