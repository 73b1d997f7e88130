// Ranks that differ, come late, fail or are interrupted. mpi_job_test.py has the same under mpirun.

#include <atomic>
#include <latch>
#include <thread>

#include <gmock/gmock.h>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/context_state.h>

#include "dist/fixtures.h"

// By default AddressSanitizer ends a process that asks for too much memory, as a case here does.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Throws;
using ::testing::ThrowsMessage;

/// Their ranks are threads, so one process is enough to run them.
class Failures : public ::testing::Test {
  void SetUp() override {
    if (under_mpirun()) GTEST_SKIP();
  }
  void TearDown() override { detail::set_interrupt_check(nullptr); }
};

std::string comm_error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const CommError& error) {
    return error.what();
  }
  return "no error";
}

using Step = std::function<void(const ProcessMesh&, bool is_odd_one)>;

/// Every rank's error, without its "[op] ", when `odd_one` takes another way through `step`.
std::vector<std::string> causes_of(int ranks, int odd_one, const Step& step) {
  return run_threads(ranks, [&](const Context& ctx) {
    const ProcessMesh mesh(ctx, {ranks});
    const std::string error = comm_error_of([&] { step(mesh, ctx.rank() == odd_one); });
    EXPECT_THAT(comm_error_of([&] { ctx.barrier(); }), HasSubstr("has failed earlier"));
    EXPECT_THROW(gather(zeros({2}, mesh, {Replicate()})), CommError) << "local ops too";
    return error.substr(error.find(' ') + 1);
  });
}

DistTensor rows(const ProcessMesh& mesh, DType dtype = DType::float32) {
  return zeros({8, 8}, mesh, {Shard(0)}, dtype);
}

TEST_F(Failures, EveryRankHearsWhoAskedForWhat) {
  const auto causes = causes_of(3, 1, [](const ProcessMesh& mesh, bool odd) {
    mesh.context().barrier();
    gather(zeros({6}, mesh, {Shard(0)}, odd ? DType::bfloat16 : DType::float16));
  });
  const auto request = [](std::string_view dtype) {
    return detail::concat(" asked for gather (op 2) from ", dtype,
                          " (6,) on mesh(axis0=3): dim 0 over axis0 as 0:2|2:4|4:6 to ", dtype,
                          " (6,) on mesh(axis0=3): same on axis0");
  };
  EXPECT_THAT(causes, Each(detail::concat("the ranks are not running the same op:\n  ranks 0, 2",
                                          request("float16"), "\n  rank 1", request("bfloat16"))));
}

TEST_F(Failures, AnyOneRankOfAnyNumberIsFoundOut) {
  for (int ranks = 2; ranks <= 7; ++ranks) {
    for (int odd_one = 0; odd_one < ranks; ++odd_one) {
      const auto causes = causes_of(ranks, odd_one, [](const ProcessMesh& mesh, bool odd) {
        gather(zeros({odd ? 15 : 14}, mesh, {Shard(0)}));
      });
      EXPECT_THAT(causes, Each(HasSubstr(detail::concat(
                              "rank ", odd_one, " asked for gather (op 1) from float32 (15,)"))));
    }
  }
}

TEST_F(Failures, EveryKindOfOpTellsItselfFromEveryOther) {
  const std::filesystem::path file = scratch_folder() / "x.npy";
  const DenseTensor ids = arange(8);
  using Op = void (*)(const ProcessMesh&, const std::filesystem::path&, const DenseTensor&);
  const std::vector<std::pair<std::string, Op>> ops{
      {"barrier", [](auto& m, auto&, auto&) { m.context().barrier(); }},
      {"gather", [](auto& m, auto&, auto&) { gather(rows(m)); }},
      {"item", [](auto& m, auto&, auto&) { item(zeros({}, m, {Partial()})); }},
      {"reshard", [](auto& m, auto&, auto&) { reshard(rows(m), {Shard(1)}); }},
      {"reshard_async", [](auto& m, auto&, auto&) { reshard_async(rows(m), {Shard(1)}).wait(); }},
      {"unfold", [](auto& m, auto&, auto&) { unfold(rows(m), 0, 2, 1); }},
      {"from_local", [](auto& m, auto&, auto& x) { from_local(x, m, {Shard(0)}); }},
      {"distribute", [](auto& m, auto&, auto& x) { distribute(x, m, {Shard(0)}); }},
      {"index_select", [](auto& m, auto&, auto& x) { index_select(rows(m), 0, x); }},
      {"nonzero", [](auto& m, auto&, auto&) { nonzero(rows(m)); }},
      {"save_npy", [](auto& m, auto& path, auto&) { save_npy(path, rows(m)); }},
      {"load_npy", [](auto& m, auto& path, auto&) { load_npy(path, m, {Shard(0)}); }}};
  for (const auto& usual : ops) {
    for (const auto& other : ops) {
      if (&usual == &other) continue;
      const auto causes = causes_of(
          3, 2, [&](const auto& mesh, bool odd) { (odd ? other : usual).second(mesh, file, ids); });
      EXPECT_THAT(causes, Each(AllOf(HasSubstr("ranks 0, 1 asked for " + usual.first + " (op 1"),
                                     HasSubstr("rank 2 asked for " + other.first + " (op 1"))));
    }
  }
}

TEST_F(Failures, EachPartOfARequestCounts) {
  const std::vector<std::pair<std::string, Step>> cases{
      {"dim 1 over",
       [](const ProcessMesh& mesh, bool odd) {
         gather(zeros({8, 8}, mesh, {Shard(odd ? 1 : 0)}));
       }},
      {"as 0:3|3:4|4:6|6:8",
       [](const ProcessMesh& mesh, bool odd) {
         reshard(rows(mesh), {odd ? Shard(1, {3, 1, 2, 2}) : Shard(1)});
       }},
      {"as 6:8|4:6",
       [](const ProcessMesh& mesh, bool odd) { gather(odd ? flip(rows(mesh), {0}) : rows(mesh)); }},
      {"partial max",
       [](const ProcessMesh& mesh, bool odd) {
         gather(zeros({4}, mesh, {Partial(odd ? ReduceOp::max : ReduceOp::sum)}));
       }},
      {"ranks 1,0,2,3",
       [](const ProcessMesh& mesh, bool odd) {
         gather(rows(odd ? ProcessMesh(mesh.context(), {4}, {}, std::vector{1, 0, 2, 3}) : mesh));
       }},
      {"number 1 from int32",
       [](const ProcessMesh& mesh, bool odd) {
         const DistTensor replicated = zeros({8, 8}, mesh, {Replicate()});
         copy_many_({clone(replicated), replicated},
                    {rows(mesh), rows(mesh, odd ? DType::int32 : DType::float32)});
       }},
      {"to read cpu int32",
       [](const ProcessMesh& mesh, bool odd) {
         index_select(rows(mesh, odd ? DType::int32 : DType::float32), 0, arange(8));
       }},
      {"to add to cpu float32 (9, 8)", [](const ProcessMesh& mesh, bool odd) {
         index_add_(zeros({odd ? 9 : 8, 8}, mesh, {Shard(0)}), 0,
                    zeros({8}, mesh, {Shard(0)}, DType::int64), rows(mesh));
       }}};
  for (const auto& [sign, step] : cases) {
    for (const std::string& cause : causes_of(4, 3, step)) {
      const std::size_t split = std::min(cause.find("rank 3 asked for"), cause.size());
      EXPECT_THAT(cause.substr(0, split), Not(HasSubstr(sign)));
      EXPECT_THAT(cause.substr(split), HasSubstr(sign)) << cause;
    }
  }
}

TEST_F(Failures, ARankThatRanAnOpAloneDoesNotJoinItWithItsNextStep) {
  const auto causes = causes_of(3, 1, [](const ProcessMesh& mesh, bool odd) {
    gather(odd ? zeros({8, 8}, mesh, {Replicate()}) : rows(mesh));
    gather(rows(mesh) + 1);
  });
  EXPECT_THAT(causes, Each(HasSubstr("on rank 1 it comes from add with 1")));
}

TEST_F(Failures, NorDoesOneThatNeededNoPeerForArithmeticOrAView) {
  const std::vector<void (*)(const DistTensor&)> steps{
      [](const DistTensor& x) { add(x, transpose(x)); },
      [](const DistTensor& x) { argmax(x); },
      [](const DistTensor& x) {
        reshape(x, {4, 16});
      },
      [](const DistTensor& x) { unfold(x, 0, 2, 1); },
      [](const DistTensor& x) { nonzero(x); },
      [](const DistTensor& x) { index_select(x, 0, arange(8)); },
      [](const DistTensor& x) { cross_entropy(x, to(select(x, 1, 0), DType::int64)); }};
  for (std::size_t k = 0; k < steps.size(); ++k) {
    const auto causes = causes_of(3, 1, [&](const ProcessMesh& mesh, bool odd) {
      steps[k](odd ? zeros({8, 8}, mesh, {Replicate()}) : rows(mesh));
      if (odd) steps[k](rows(mesh) + 1);
    });
    EXPECT_THAT(causes, Each(ContainsRegex("^the ranks (disagree|are not running)")))
        << "step " << k;
  }
}

TEST_F(Failures, RanksThatExpectOtherPartnersFailToo) {
  const auto causes = causes_of(3, 0, [](const ProcessMesh& mesh, bool odd) {
    gather(rows(odd ? ProcessMesh(mesh.context(), {2}, {}, std::vector{0, 1}) : mesh));
  });
  EXPECT_THAT(causes, Each(HasSubstr("rank 0 asked for gather on another set of 2 ranks")));
}

TEST_F(Failures, AMismatchReachesOnlyTheRanksThatWaitForItsMesh) {
  run_threads(4, [](const Context& ctx) {
    const int first = ctx.rank() / 2 * 2;
    const ProcessMesh pair(ctx, {2}, {}, std::vector{first, first + 1});
    const auto step = [&] { gather(rows(pair, ctx.rank() == 1 ? DType::int32 : DType::float32)); };
    if (first == 0) {
      EXPECT_THROW(step(), CommError);
      return;
    }
    if (ctx.rank() == 2) std::this_thread::sleep_for(60ms);
    step();
    EXPECT_THAT(comm_error_of([&] { ctx.barrier(); }), HasSubstr("rank 1 asked for gather"));
  });
}

TEST_F(Failures, SetsOfRanksCountTheirOwnOpsAndLocalOpsWaitForNobody) {
  run_threads(4, [](const Context& ctx) {
    const ProcessMesh all(ctx, {4});
    const ProcessMesh low(ctx, {2}, {}, std::vector{0, 1});
    const ProcessMesh last(ctx, {1}, {}, std::vector{3});
    if (ctx.rank() < 3) gather(rows(low));  // Rank 2 is outside, and may call or not.
    if (ctx.rank() < 2) gather(zeros({2}, low, {Replicate()}));
    if (ctx.rank() != 2) reshard(rows(low), {Replicate()}, last);
    if (ctx.rank() == 0) {
      const DistTensor replicated = full({1}, 7, all, {Replicate()});
      EXPECT_EQ(item(replicated)->to<int>(), 7);
      reshard_async(replicated, {Shard(0)}).wait();
    }
    EXPECT_THAT(values_of(distribute(arange(4), all, {Shard(0)})), ElementsAre(0, 1, 2, 3));
  });
}

TEST_F(Failures, FingerprintsCanBeSwitchedOff) {
  const auto body = [](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2});
    const DistTensor x = distribute(arange(4), mesh, {Shard(0)});
    const DistTensor replicated = zeros({4}, mesh, {Replicate()}, DType::int64);
    ctx.rank() == 0 ? copy_(replicated, x) : reshard_into(replicated, x);
    EXPECT_THAT(values_of(replicated), ElementsAre(0, 1, 2, 3));
    EXPECT_THROW(distribute(arange(4 + ctx.rank()), mesh, {Shard(0)}), ValueError);
  };
  run_threads(2, body, {.context = {.fingerprints = false}});
  EXPECT_THROW(run_threads(2, body, {.context = {.fingerprints = true}}), CommError);
}

TEST_F(Failures, ATimeoutNamesTheRanksThatNeverCameAndNotThoseTheyHoldUp) {
  std::latch timed_out(6);
  const auto body = [&](const Context& ctx) {
    const bool is_late = ctx.rank() == 2 || ctx.rank() == 5;
    if (is_late) timed_out.wait();
    std::string error = comm_error_of([&] { ctx.barrier(); });
    if (!is_late) timed_out.count_down();
    return error;
  };
  EXPECT_THAT(
      run_threads(8, body, {.context = {.timeout = 4s}}),
      Each(ContainsRegex(R"(barrier. rank . timed out after 4.* s of waiting for ranks 2, 5;)")));
}

TEST_F(Failures, ATimeoutSaysWhereTheOthersAreWaiting) {
  const auto body = [](const Context& ctx) {
    const ProcessMesh pair(ctx, {2}, {}, std::vector{ctx.rank(), (ctx.rank() + 1) % 3});
    gather(rows(pair));
  };
  EXPECT_THAT([&] { run_threads(3, body, {.context = {.timeout = 4s}}); },
              ThrowsMessage<CommError>(HasSubstr("is waiting in gather with other ranks")));
}

TEST_F(Failures, ARankThatRunsOutOfMemoryTellsTheOthers) {
  constexpr std::int64_t kTooMany = std::int64_t{1} << 58;
  const auto causes = causes_of(3, 1, [&](const ProcessMesh& mesh, bool /*odd*/) {
    const DistTensor x = expand(zeros({1}, mesh, {Shard(0)}, DType::uint8), {kTooMany});
    reshard(x, {Shard(0, {1, kTooMany - 2, 1})});
  });
  EXPECT_THAT(causes, Each(ContainsRegex("^rank 1 failed in reshard: .* out of host memory")));
}

struct Interrupt {};
std::atomic<std::thread::id> interrupted_thread;

void interrupt_this_thread() {
  interrupted_thread = std::this_thread::get_id();
  detail::set_interrupt_check([] {
    if (interrupted_thread == std::this_thread::get_id()) throw Interrupt();
  });
}

TEST_F(Failures, AnInterruptEndsAWaitAndBreaksTheContext) {
  for (const bool in_background : {false, true}) {
    std::latch over(1);
    run_threads(2, [&](const Context& ctx) {
      const DistTensor x = rows(ProcessMesh(ctx, {2}));
      if (ctx.rank() == 0) {
        interrupt_this_thread();
        const auto wait = [&] {
          in_background ? reshard_async(x, {Shard(1)}).wait() : reshard(x, {Shard(1)});
        };
        EXPECT_THAT(wait, Throws<Interrupt>());
        detail::set_interrupt_check(nullptr);
        over.count_down();
      }
      over.wait();
      EXPECT_THAT(comm_error_of([&] { ctx.barrier(); }), HasSubstr("rank 0 was interrupted"));
    });
  }
}

TEST_F(Failures, AnInterruptOfRunThreadsEndsItsRanks) {
  interrupt_this_thread();
  const auto for_ever = [](const Context& ctx) {
    while (true) ctx.barrier();
  };
  EXPECT_THAT([&] { run_threads(2, for_ever); }, Throws<Interrupt>());
}

TEST_F(Failures, AHandleAndATensorOutliveTheirContext) {
  auto handles = run_threads(2, [](const Context& ctx) {
    const DistTensor x = distribute(arange(4), ProcessMesh(ctx, {2}), {Shard(0)});
    return reshard_async(x, {Replicate()});
  });
  for (ReshardHandle& handle : handles) {
    const DistTensor replicated = handle.wait();
    EXPECT_THAT(to_vector<int>(replicated.local()), ElementsAre(0, 1, 2, 3));
    EXPECT_THROW(replicated.context().barrier(), CommError);
  }
}

TEST(FromLocal, AgreesOnRaggedShapesAndRefusesAnotherDtypeWithNothingLost) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const int rank = mesh.context().rank();
    const DenseTensor shard =
        narrow(arange(7), 0, std::array{0, 1, 5}[rank], std::array{1, 4, 2}[rank]);
    EXPECT_THAT([&] { from_local(rank == 1 ? to(shard, DType::int32) : shard, mesh, {Shard(0)}); },
                ThrowsMessage<ValueError>(AllOf(HasSubstr("int64"), HasSubstr("int32"))));
    EXPECT_THAT(values_of(from_local(shard, mesh, {Shard(0)})), ElementsAre(0, 1, 2, 3, 4, 5, 6));
  });
}

}  // namespace
}  // namespace stridemesh::test
