#include <atomic>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/launch/startup.h>

#include "support/ranks.h"

namespace stridemesh::test {
namespace {

using detail::choose_setup;
using detail::GpuReport;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

TEST(RunThreads, ReturnsResultsInRankOrder) {
  const auto results = run_threads(3, [](const Context& ctx) {
    return std::make_unique<int>(10 * ctx.world_size() + ctx.rank());
  });
  using ::testing::Pointee;
  EXPECT_THAT(results, ElementsAre(Pointee(30), Pointee(31), Pointee(32)));
}

TEST(RunThreads, WakesTheOthersAndRethrowsTheCause) {
  std::atomic<int> woken = 0;
  const auto body = [&](const Context& ctx) {
    if (ctx.rank() == 2) throw std::logic_error("the cause");
    try {
      ctx.barrier();
    } catch (const CommError& error) {
      EXPECT_THAT(error.what(), HasSubstr("rank 2 has failed"));
      ++woken;
      throw;
    }
  };
  EXPECT_THAT([&] { run_threads(4, body); }, ThrowsMessage<std::logic_error>(StrEq("the cause")));
  EXPECT_EQ(woken, 3);
}

TEST(RunThreads, GroupsRanksByMadeUpHost) {
  const auto hosts = run_threads(4, [](const Context& ctx) { return ctx.state().comm().hosts(); },
                                 {.hosts = {"b", "a", "b", "a"}});
  EXPECT_THAT(hosts, ::testing::Each(ElementsAre(0, 1, 0, 1)));
}

TEST(RunThreads, RefusesBadOptions) {
  const auto body = [](const Context&) { ADD_FAILURE() << "must not run"; };
  EXPECT_THROW(run_threads(0, body), ValueError);
  EXPECT_THROW(run_threads(2, body, {.hosts = {"a"}}), ValueError);
  EXPECT_THROW(run_threads(2, body, {.device = Device::cuda(1000)}), DeviceError);
  EXPECT_THROW(run_threads(2, body, {.context = {.staging_bytes = 0}}), ValueError);
}

TEST(Init, JoinsTheJobOrIsOneRankAlone) {
  const Context ctx = init({.device = DeviceChoice::cpu, .context = {.staging_bytes = 4096}});
  EXPECT_EQ(ctx.world_size(), under_mpirun() ? ranks_available() : 1);
  EXPECT_EQ(ctx.comm_name(), under_mpirun() ? "mpi" : "threads");
  EXPECT_EQ(ctx.device(), Device::cpu());
  EXPECT_EQ(ctx.options().staging_bytes, 4096);
  ctx.barrier();
}

TEST(Init, RefusesOptionsThatDifferOnEveryRank) {
  const detail::ThreadGroup group({"a", "a", "a"}, std::chrono::minutes(1));
  run_threads(3, [&](const Context& ctx) {
    InitOptions options{.device = DeviceChoice::cpu};
    if (ctx.rank() == 2) options.context.staging_bytes = 7;
    EXPECT_THAT([&] { detail::start_on(group.communicator(ctx.rank()), options); },
                ThrowsMessage<ValueError>(::testing::ContainsRegex("rank 2 has .* staging 7 ")));
  });
}

TEST(Init, ChoosesTheDeviceAndTheCommunicator) {
  const std::vector<GpuReport> own{{0, "a", ""}, {0, "b", ""}, {2, "a", ""}};
  const std::vector<GpuReport> shared{{0, "a", ""}, {0, "a", ""}};
  const std::vector<GpuReport> one_without{{0, "a", ""}, {1, "", "no driver"}};
  constexpr DeviceChoice kAnyDevice = DeviceChoice::automatic;
  constexpr CommChoice kAnyComm = CommChoice::automatic;
  using Chosen = detail::Setup;

  EXPECT_EQ(choose_setup(kAnyDevice, kAnyComm, own, true), (Chosen{true, true, false}));
  EXPECT_EQ(choose_setup(kAnyDevice, kAnyComm, own, false), (Chosen{true, false, false}));
  EXPECT_EQ(choose_setup(kAnyDevice, CommChoice::mpi, own, true), (Chosen{true, false, false}));
  EXPECT_EQ(choose_setup(kAnyDevice, kAnyComm, shared, true), (Chosen{true, false, true}));
  EXPECT_EQ(choose_setup(kAnyDevice, CommChoice::nccl, shared, true), (Chosen{true, true, true}));
  EXPECT_EQ(choose_setup(kAnyDevice, kAnyComm, one_without, true), Chosen{});
  EXPECT_EQ(choose_setup(DeviceChoice::cpu, kAnyComm, own, true), Chosen{});

  EXPECT_THAT([&] { choose_setup(DeviceChoice::cuda, kAnyComm, one_without, true); },
              ThrowsMessage<DeviceError>(HasSubstr("rank 1 has none: no driver")));
  EXPECT_THROW(choose_setup(kAnyDevice, CommChoice::nccl, one_without, true), DeviceError);
  EXPECT_THROW(choose_setup(DeviceChoice::cpu, CommChoice::nccl, own, true), ValueError);
}

}  // namespace
}  // namespace stridemesh::test
