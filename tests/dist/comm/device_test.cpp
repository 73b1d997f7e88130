#include <numeric>

#include <stridemesh/dist/execute/context_state.h>

#include "dist/comm/device_checks.h"
#include "support/ranks.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

TEST(DeviceBuffers, TravelThroughTheHostFromTheTestDevice) {
  for (int ranks = 1; ranks <= std::min(ranks_available(), 4); ++ranks) {
    on_ranks(ranks, [](const Context& ctx) { check_exchanges(ctx.state().comm(), test_device()); });
  }
}

TEST(DeviceBuffers, TravelFromAGpu) {
  STRIDEMESH_SKIP_WITHOUT_GPU();
  on_ranks(std::min(ranks_available(), 4), [](const Context& ctx) {
    check_exchanges(ctx.state().comm(), ctx.device().is_cpu() ? Device::cuda() : ctx.device());
  });
}

TEST(DeviceBuffers, AreGatheredAndReducedByNccl) {
  STRIDEMESH_SKIP_WITHOUT_GPU();
  on_ranks(std::min(ranks_available(), 4), [](const Context& ctx) {
    if (ctx.comm_name() != "nccl") GTEST_SKIP() << "it needs --comm=nccl --device=cuda";
    std::vector<int> ranks(ctx.world_size());
    std::iota(ranks.begin(), ranks.end(), 0);
    EXPECT_GT(check_collectives(ctx.state().comm(), ctx.device(), ranks), 0);
    // A group in another order, which rank 0 knows nothing of.
    if (ctx.rank() == 0) return;
    check_collectives(ctx.state().comm(), ctx.device(), {ranks.rbegin(), ranks.rend() - 1});
  });
}

}  // namespace
}  // namespace stridemesh::test
