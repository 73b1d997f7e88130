#include <cmath>
#include <complex>
#include <cstring>
#include <future>

#include <stridemesh/dense/parse.h>

#include "fixtures.h"

namespace stridemesh::test {
namespace {

TEST(Reshard, TellsNestedSplitsFromFlatOnesAndMeshOrderFromRankOrder) {
  on_ranks(6, [](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2, 3}, {}, {{4, 0, 5, 2, 1, 3}});
    for (const Ints& shape : {Ints{7, 3}, Ints{3, 7}}) {
      DistTensor x = distribute(counting(shape), mesh, {Shard(0), Shard(0)});
      for (const char* placements : {"S0,S0", "S1,S0", "R,R"}) {
        x = reshard(x, parse_placements(placements));
        EXPECT_TRUE(has_value(x, shape, iota(21)));
      }
    }
  });
}

TEST(Reshard, RefusesBadLayoutsOnEveryRankAndGoesOn) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({4, 3}), mesh, {Shard(0), Shard(1)});
    EXPECT_REFUSED(ValueError, "needs 2 placements", reshard(x, {Shard(0)}));
    EXPECT_REFUSED(IndexError, "[reshard] dim 2", reshard(x, {Shard(2), Replicate()}));
    EXPECT_REFUSED(ValueError, "do not add up to 4", reshard(x, {Shard(0, {1, 2}), Replicate()}));
    EXPECT_REFUSED(ValueError, "negative size -1", reshard(x, {Shard(0, {-1, 5}), Replicate()}));
    EXPECT_REFUSED(ValueError, "has 1 sizes, but needs 2", reshard(x, {Shard(0, {4}), Shard(1)}));
    EXPECT_REFUSED(ValueError, "both sum and max", reshard(x, {Partial(), Partial("max")}));
    EXPECT_REFUSED(TypeError, "complex64 has no order",
                   reshard(to(x, DType::complex64), {Partial("min"), Replicate()}));
    EXPECT_REFUSED(ValueError, "output has shape (3, 4)", reshard_into(transpose(clone(x)), x));
    EXPECT_REFUSED(ValueError, "1 targets but 2 sources", copy_many_({x}, {x, x}));
    EXPECT_REFUSED(ValueError, "pair 1", copy_many_({x, x[0]}, {flip(x, {0}), x}));
    EXPECT_EQ(mesh.context().stats().bytes_sent, 0);
    EXPECT_TRUE(has_value(x, {4, 3}, iota(12)));
  });
}

/// Each of three ranks gives one partial value, repeated so that vector code runs.
Scalar reduced(const ProcessMesh& mesh, const char* op, const std::vector<Scalar>& partial_values,
               DType dtype) {
  const DenseTensor own =
      full({200}, partial_values[mesh.context().rank()], dtype, mesh.context().device());
  const DenseTensor all = to(gather(from_local(own, mesh, {Partial(op)})), Device::cpu());
  EXPECT_EQ(std::memcmp(all.raw_data(), all[1].raw_data(), all.nbytes() - element_size(dtype)), 0);
  return item(all[0]);
}

TEST(Partial, IsRightForEveryDtypeAndOp) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    for (const DType dtype : kAllDTypes) {
      SCOPED_TRACE(to_string(dtype));
      const bool is_bool = dtype == DType::bool_;
      EXPECT_EQ(reduced(mesh, "sum", {2, 0, 4}, dtype).to<int>(), is_bool ? 1 : 6);
      EXPECT_EQ(reduced(mesh, "prod", {2, 1, 3}, dtype).to<int>(), is_bool ? 1 : 6);
      if (is_complex(dtype)) continue;
      EXPECT_EQ(reduced(mesh, "max", {0, 4, 0}, dtype).to<int>(), is_bool ? 1 : 4);
      EXPECT_EQ(reduced(mesh, "min", {2, 4, 0}, dtype).to<int>(), 0);
    }
  });
}

TEST(Partial, IsRightWhereTransportsAreWrong) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    EXPECT_EQ(reduced(mesh, "sum", {200, 200, 0}, DType::uint8).to<int>(), 144);
    EXPECT_EQ(reduced(mesh, "sum", {30000, 10000, 0}, DType::int16).to<int>(), 40000 - 65536);
    EXPECT_EQ(reduced(mesh, "max", {30000, 10000, -5}, DType::int16).to<int>(), 30000);
    EXPECT_EQ(reduced(mesh, "max", {1, UINT64_MAX, 2}, DType::uint64).to<std::uint64_t>(),
              UINT64_MAX);
    EXPECT_EQ(reduced(mesh, "sum", {256, 1, 1}, DType::bfloat16).to<int>(), 258);
    const std::complex<double> i(0, 1);
    EXPECT_EQ(reduced(mesh, "prod", {i, i, i}, DType::complex64).to<std::complex<double>>(), -i);
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      for (int holder = 0; holder < 3; ++holder) {
        std::vector<Scalar> partial_values{1, 2, 3};
        partial_values[holder] = NAN;
        EXPECT_TRUE(std::isnan(reduced(mesh, "max", partial_values, dtype).to<double>()));
        EXPECT_TRUE(std::isnan(reduced(mesh, "min", partial_values, dtype).to<double>()));
      }
    }
  });
}

TEST(Partial, SumsInMeshOrderWhateverTheStagingLimit) {
  for (const std::int64_t limit : {16, 1 << 20}) {
    on_mesh({3},
            [](const ProcessMesh& mesh) {
              if (mesh.context().comm_name() == "nccl")
                return;  // Its collectives pick their own order.
              EXPECT_EQ(reduced(mesh, "sum", {1, 1e10, -1e10}, DType::float32).to<float>(), 0);
              EXPECT_EQ(reduced(mesh, "sum", {1e10, -1e10, 1}, DType::float32).to<float>(), 1);
            },
            {.context = {.staging_bytes = limit, .direct_copies = limit > 1000}});
  }
}

TEST(Partial, IsEnteredForFreeAndKeepsNegativeZero) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(from_vector<float>({-0.0F, 0.0F, 3}), mesh, {Shard(0)});
    const DistTensor p = reshard(x, {Partial()});
    EXPECT_EQ(mesh.context().stats().bytes_sent, 0);
    EXPECT_EQ(to_vector<std::int32_t>(view(gather(p), DType::int32)),
              to_vector<std::int32_t>(view(gather(x), DType::int32)));
  });
}

TEST(Reshard, StagesNoMoreThanTheLimitAndNothingForContiguousPieces) {
  constexpr std::int64_t kLimit = 20000;
  on_mesh({3},
          [&](const ProcessMesh& mesh) {
            const Context& ctx = mesh.context();
            const DistTensor x = distribute(counting({300, 301}, DType::int32), mesh, {Shard(0)});
            const DistTensor replicated = reshard(x, {Replicate()});
            EXPECT_EQ(ctx.stats().peak_staging_bytes, 0);
            EXPECT_EQ(values_of(reshard(reshard(x, {Shard(1)}), {Shard(0)})), iota(x.numel()));
            gather(reshard(to(replicated, DType::bfloat16), {Partial()}));
            EXPECT_GT(ctx.stats().peak_staging_bytes, 0);
            EXPECT_LE(ctx.stats().peak_staging_bytes, kLimit);
          },
          {.context = {.staging_bytes = kLimit, .direct_copies = false}});
}

TEST(Reshard, NeverReplaysAnotherCallsStridesOrDtype) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    for (const DType dtype : {DType::int8, DType::float64}) {
      const DistTensor x = distribute(counting({2, 2}, dtype), mesh, {Shard(0)});
      const DistTensor turned = transpose(distribute(counting({2, 2}, dtype), mesh, {Shard(1)}));
      EXPECT_EQ(values_of(x), (Ints{0, 1, 2, 3}));
      EXPECT_EQ(values_of(turned), (Ints{0, 2, 1, 3}));
      EXPECT_EQ(values_of(expand(x[{Slice(), Slice(1, 2)}], {2, 2})), (Ints{1, 1, 3, 3}));
    }
  });
}

TEST(CopyMany, SharesRoundsAndCastsOnTheCheaperSide) {
  on_ranks(2, [](const Context& ctx) {
    const ProcessMesh here(ctx, {1}, {}, {{0}});
    const ProcessMesh there(ctx, {1}, {}, {{1}});
    const DistTensor fused = empty({40, 3}, there, {Replicate()}, DType::int16);
    std::vector<DistTensor> sources;
    for (const DenseTensor& row : unbind(counting({40, 3}))) {
      const DType dtype = sources.size() < 10 ? DType::int8 : DType::float64;
      sources.push_back(distribute(to(row, dtype), here, {Replicate()}));
    }
    copy_many_(unbind(fused), sources);
    EXPECT_EQ(total(ctx, ctx.stats().messages), 1);
    EXPECT_EQ(total(ctx, ctx.stats().bytes_sent), 10 * 3 * 1 + 30 * 3 * 2);
    EXPECT_TRUE(has_value(fused, {40, 3}, iota(120)));
  });
}

TEST(Reshard, NeedsNothingOfRanksOutsideBothMeshes) {
  on_ranks(3, [](const Context& ctx) {
    if (ctx.rank() == 1) return;
    const ProcessMesh pair(ctx, {2}, {}, {{2, 0}});
    EXPECT_EQ(values_of(distribute(counting({5}), pair, {Shard(0)})), iota(5));
  });
}

TEST(ReshardAsync, KeepsProgramOrderWithOtherOps) {
  for (const ThreadOptions& options : {ThreadOptions(), on_test_device()}) {
    on_mesh(
        {3},
        [](const ProcessMesh& mesh) {
          const DistTensor x = distribute(counting({5, 4}), mesh, {Shard(0)});
          const DistTensor out = empty({5, 4}, mesh, {Replicate()}, DType::float32);
          ReshardHandle first = reshard_async(x, {Shard(1)});
          CopyHandle second = copy_many_async_({out}, {flip(x, {0, 1})});
          { const ReshardHandle dropped = reshard_async(x, {Replicate()}); }
          EXPECT_EQ(values_of(x), iota(20));
          second.wait();
          EXPECT_EQ(values_of(flip(out, {0, 1})), iota(20));
          EXPECT_TRUE(has_value(first.wait(), {5, 4}, iota(20)));
          EXPECT_REFUSED(ValueError, "[reshard_async]", reshard_async(x, {Shard(0), Shard(0)}));
        },
        options);
  }
}

TEST(ReshardAsync, RunsWhileTheCallerDoesOtherWork) {
  // Rank 1 starts only after rank 0 is back, and rank 0 waits only after rank 1 has the result.
  std::promise<void> started;
  std::promise<void> arrived;
  run_threads(2,
              [&](const Context& ctx) {
                const DistTensor x = distribute(counting({64}), ProcessMesh(ctx, {2}), {Shard(0)});
                if (ctx.rank() == 1) started.get_future().wait();
                ReshardHandle handle = reshard_async(x, {Replicate()});
                if (ctx.rank() == 0) {
                  copy_(empty_like(x), x);
                  started.set_value();
                  arrived.get_future().wait();
                }
                EXPECT_EQ(to_vector<std::int64_t>(handle.wait().local()), iota(64));
                if (ctx.rank() == 1) arrived.set_value();
              },
              {.context = {.staging_bytes = 80, .direct_copies = false}});
}

/// Takes some GiB and seconds, so it runs only when asked for.
TEST(Slow, OffsetsCountsAndMessagesPassTwoToThe31) {
  if (!detail::environment_switch("STRIDEMESH_SLOW_TESTS"))
    GTEST_SKIP() << "set STRIDEMESH_SLOW_TESTS=1";
  on_ranks(2, [](const Context& ctx) {
    constexpr std::int64_t kSize = (std::int64_t{1} << 31) + 16;
    constexpr std::int64_t kStep = (std::int64_t{1} << 30) + 4;
    const Slice marks({}, {}, kStep);
    const DistTensor b = zeros({kSize}, ProcessMesh(ctx, {1}, {}, {{0}}), {Shard(0)}, DType::uint8);
    b[marks] = from_vector(Ints{1, 2, 3});
    const DistTensor moved = reshard(flip(b, {0}), {Shard(0)}, ProcessMesh(ctx, {1}, {}, {{1}}));
    EXPECT_EQ(total(ctx, ctx.stats().bytes_sent), kSize);
    EXPECT_LE(ctx.stats().peak_staging_bytes, ctx.options().staging_bytes);
    EXPECT_TRUE(has_value(contiguous(flip(moved, {0})[marks]), {3}, {1, 2, 3}));
    EXPECT_TRUE(has_value(moved[Slice(6, 9)], {3}, {0, 3, 0}));
  });
}

}  // namespace
}  // namespace stridemesh::test
