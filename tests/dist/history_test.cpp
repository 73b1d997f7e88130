// Ranks that mean different tensors, numbers or arrays, and ranks that differ as the docs allow.

#include <algorithm>
#include <array>
#include <latch>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

#include <gmock/gmock.h>

#include "dist/fixtures.h"

namespace stridemesh::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Their ranks are threads, so one process is enough to run them.
class Histories : public ::testing::Test {
  void SetUp() override {
    if (under_mpirun()) GTEST_SKIP();
  }
};

/// `odd` is 1 on one rank, and 0 on the others.
using OddProgram = std::function<void(const ProcessMesh& mesh, int odd)>;

std::vector<std::string> errors_of(const Dims& shape, int odd_one, const OddProgram& program) {
  return run_threads(static_cast<int>(shape.product()), [&](const Context& ctx) -> std::string {
    try {
      program(ProcessMesh(ctx, shape), ctx.rank() == odd_one ? 1 : 0);
    } catch (const CommError& error) {
      return error.what();
    }
    return "";
  });
}

DistTensor square(const ProcessMesh& mesh, double value = 1) {
  return full({6, 6}, value, mesh, {Shard(0)});
}

/// Doubles its input, and throws at a negative one.
void register_picky_kernel() {
  static const bool is_registered = [] {
    const auto run = [](std::span<const DenseTensor> tensors, std::span<const Scalar> attributes) {
      if (item(any(tensors[0] < 0)).to<bool>()) throw std::runtime_error("a negative input");
      copy_(tensors[1], tensors[0] * (attributes.empty() ? 2 : attributes[0]));
    };
    register_kernel({.op = "picky",
                     .dtypes = {DType::float32},
                     .args = {{}, {.access = Access::out}},
                     .function = run,
                     .rule = {.dims = "nd->nd", .whole = "d"}});
    return true;
  }();
  ASSERT_TRUE(is_registered);
}

TEST_F(Histories, AnErrorTracesTheDifferenceToItsStart) {
  const auto errors = errors_of({3}, 1, [](const ProcessMesh& mesh, int odd) {
    DistTensor x = square(mesh) * (odd + 2);
    for (int step = 0; step < 5; ++step) x = tanh(x) + square(mesh);
    gather(x);
  });
  EXPECT_THAT(errors, Each(::testing::StartsWith("[gather] the ranks disagree about the operand:\n"
                                                 "  on ranks 0, 2 it comes from mul with 2\n"
                                                 "  on rank 1 it comes from mul with 3\n"
                                                 "The ranks of a mesh must pass the same")));
}

TEST_F(Histories, AnyOneRankOfAnyNumberIsFoundOut) {
  for (int ranks = 2; ranks <= 9; ++ranks) {
    const auto program = [](const ProcessMesh& mesh, int odd) {
      gather(full({20}, odd, mesh, {Shard(0)}));
    };
    EXPECT_THAT(errors_of({ranks}, -1, program), Each(""));
    for (int odd_one = 0; odd_one < ranks; ++odd_one) {
      EXPECT_THAT(errors_of({ranks}, odd_one, program), Each(HasSubstr("full with 1")));
    }
  }
}

TEST_F(Histories, EveryOpPassesADifferenceOn) {
  register_picky_kernel();
  using Op = DistTensor (*)(const DistTensor&);
  const std::vector<Op> ops{
      [](const DistTensor& x) { return x; },
      [](const DistTensor& x) { return flip(transpose(x), {0}); },
      [](const DistTensor& x) { return clone(x); },
      [](const DistTensor& x) { return contiguous(transpose(x)); },
      [](const DistTensor& x) { return to(x, DType::int32); },
      [](const DistTensor& x) { return to(x[0], DType::int32); },
      [](const DistTensor& x) { return reshard(x, {Shard(1)}); },
      [](const DistTensor& x) { return reshard_async(x, {Partial()}).wait(); },
      [](const DistTensor& x) { return reshape(flip(x, {1}), {36}); },
      [](const DistTensor& x) {
        return reshape(x, {4, 9});
      },
      [](const DistTensor& x) { return unfold(x, 0, 2, 1); },
      [](const DistTensor& x) {
        return cat({x, zeros_like(x)}, 1);
      },
      [](const DistTensor& x) { return copy_(zeros_like(x), x); },
      [](const DistTensor& x) { return ones_like(x) += x; },
      [](const DistTensor& x) { return exp(x[0]); },
      [](const DistTensor& x) { return x + arange(6); },
      [](const DistTensor& x) { return sum(x, 0); },
      [](const DistTensor& x) { return argmax(x, 0); },
      [](const DistTensor& x) { return argmax(x, 1); },
      [](const DistTensor& x) {
        return matmul(x, ones({6, 2}, x.mesh(), {Replicate()}));
      },
      [](const DistTensor& x) { return softmax(x, 1); },
      [](const DistTensor& x) { return call_op("picky", {x})[0]; },
      [](const DistTensor& x) { return prepare_data(x, {.dtype = DType::float64}); },
      [](const DistTensor& x) { return prepare_data(transpose(x), {.contiguous = true}); },
      [](const DistTensor& x) { return index_select(x, 0, arange(3)); },
      [](const DistTensor& x) { return index_select(x, 1, arange(3)); },
      [](const DistTensor& x) { return index_add_(zeros_like(x), 1, arange(6), x, 2); },
      [](const DistTensor& x) { return nonzero(x); },
      [](const DistTensor& x) {
        return embedding_sparse_grad(zeros_like(x), x, arange(6)).values();
      },
      [](const DistTensor& x) {
        return expand_grad(zeros({6}, x.mesh(), {Partial()}), x, {6, 6});
      },
      [](const DistTensor& x) {
        return unfold_grad(zeros({11}, x.mesh(), {Shard(0)}), x, 0, 6, 1);
      },
      [](const DistTensor& x) { return flip_grad(zeros_like(x), x, {1}); }};
  for (std::size_t k = 0; k < ops.size(); ++k) {
    const auto program = [&](const ProcessMesh& mesh, int odd) {
      gather(ops[k](square(mesh, 1 + odd)));
    };
    EXPECT_THAT(errors_of({3}, 1, program), Each(HasSubstr("the ranks disagree"))) << "op " << k;
    EXPECT_THAT(errors_of({3}, -1, program), Each("")) << "op " << k;
  }
}

TEST_F(Histories, EveryKindOfArgumentCounts) {
  register_picky_kernel();
  const std::filesystem::path file = scratch_folder() / "x.safetensors";
  const auto picked = [](int odd, const DistTensor& q, const DistTensor& k) {
    gather(odd != 0 ? k : q);
  };
  const std::vector<std::pair<std::string, OddProgram>> cases{
      {"randn with 1", [](auto& m, int odd) { gather(randn({6}, odd, m, {Shard(0)})); }},
      {"arange with 1", [](auto& m, int odd) { gather(arange(odd, odd + 6, 1, m, {Shard(0)})); }},
      {"from sub", [](auto& m, int odd) { gather(odd != 0 ? square(m) - 1 : square(m) + 1); }},
      {"picky with 1", [](auto& m, int odd) { gather(call_op("picky", {square(m)}, {odd})[0]); }},
      {"other values",
       [](auto& m, int odd) { gather(full({6}, (1LL << 60) + odd, m, {Shard(0)}, DType::int64)); }},
      {"another view", [](auto& m, int odd) { gather(select(square(m), 1, odd)); }},
      {"another view",
       [](auto& m, int odd) {
         gather(prepare_data(select(square(m), 1, odd), {.contiguous = true}));
       }},
      {"an array", [](auto& m, int odd) { gather(square(m) + full({6}, odd)); }},
      {"an array", [](auto& m, int odd) { gather(copy_(square(m), full({6}, odd))); }},
      {"the indices", [](auto& m, int odd) { index_select(square(m), 0, arange(3) + odd); }},
      {"an array", [](auto& m, int odd) { gather(index_select(square(m), 1, arange(3) + odd)); }},
      {"an array", [](auto& m, int odd) { gather(index_put_(square(m), {arange(3) + odd}, 0)); }},
      {"fill_ with 1", [](auto& m, int odd) { gather(index_put_(square(m), {arange(3)}, odd)); }},
      {"mul_ with 2", [](auto& m, int odd) { gather(square(m) *= 1 + odd); }},
      {"tensor 1",
       [](auto& m, int odd) {
         const DistTensor whole = zeros({6, 6}, m, {Replicate()});
         copy_many_async_({whole, clone(whole)}, {square(m), square(m, odd)}).wait();
       }},
      {"copy_ (op 2)",
       [&](auto& m, int odd) {
         const std::array targets{square(m), square(m)};
         copy_(targets[odd], transpose(square(m, 2)));
         copy_(targets[1 - odd], transpose(square(m, 3)));
         gather(targets[0]);
       }},
      {"from_local (op 2)",
       [&](auto& m, int odd) {
         const DistTensor q = from_local(ones({2}), m, {Shard(0)});
         picked(odd, q, from_local(zeros({2}), m, {Shard(0)}));
       }},
      {"distribute (op 2)",
       [&](auto& m, int odd) {
         const DistTensor q = distribute(ones({1}), m, {Shard(0)});
         picked(odd, q, distribute(zeros({1}), m, {Shard(0)}));
       }},
      {"of 'k'",
       [&](auto& m, int odd) {
         save(file, DistTensorMap{{"q", square(m)}, {"k", square(m, 2)}});
         const DistTensorMap loaded = load(file, m, {{"q", {Shard(0)}}, {"k", {Shard(0)}}});
         picked(odd, loaded.at("q"), loaded.at("k"));
       }},
      {"the tensor 'w'", [&](auto& m, int odd) {
         const DistTensor w = zeros({4}, m, {Replicate()});
         if (odd != 0) fill_(w, 1);
         save(file, DistTensorMap{{"b", square(m)}, {"w", w}});
       }}};
  for (const auto& [sign, program] : cases) {
    EXPECT_THAT(errors_of({3}, 2, program),
                Each(AllOf(HasSubstr("the ranks disagree"), HasSubstr(sign))));
    EXPECT_THAT(errors_of({3}, -1, program), Each("")) << sign;
  }
}

TEST_F(Histories, AMissedWriteIsRememberedForAnyNumberOfOps) {
  const auto errors = errors_of({2, 2}, 1, [](const ProcessMesh& mesh, int odd) {
    const DistTensor x = zeros({4}, mesh, {Shard(0), Replicate()});
    if (odd != 0) x[0] = 5;
    for (int step = 0; step < 600; ++step) x -= x * 0.5;
    gather(x);
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("was not the same on all the ranks that hold"),
                                 HasSubstr("on rank 1 there was last fill_ with 5"))));
}

// Each write is made by the ranks that hold a part of its target, and at random by others. In half
// of the programs one holder skips a write that another makes, which must be the only error.
TEST_F(Histories, OnlyTheHoldersOfItsElementsNeedToMakeAWrite) {
  constexpr int kRows = 7;
  constexpr int kColumns = 5;
  const std::array layouts{"S0,R", "S0,S1", "R,S1", "S0,S0", "S1,P", "S0[0,7],S1[2,0,3]"};
  int refused = 0;
  for (unsigned seed = 0; seed < 120; ++seed) {
    bool has_slip = false;
    const auto errors = errors_of({2, 3}, -1, [&](const ProcessMesh& mesh, int /*odd*/) {
      const int rank = mesh.context().rank();
      std::mt19937 random(seed);
      std::mt19937 own(seed * 6 + rank + 1000);
      const auto below = [&](int count) { return static_cast<int>(random() % count); };
      DistTensor x = zeros({kRows, kColumns}, mesh, parse_placements(layouts[seed / 2 % 6]));
      Ints expected(kRows * kColumns);
      for (int step = 1; step <= 6; ++step) {
        const int row = below(kRows);
        const int stride = 1 + below(kRows);
        const int column = below(kColumns);
        const int width = below(kColumns - column + 1);
        const DistTensor part = x[{Slice(row, {}, stride), Slice(column, column + width)}];
        std::vector<int> holders;
        for (int other = 0; other < mesh.size(); ++other) {
          if (part.dist_attr().local_shape(other).product() > 0) holders.push_back(other);
        }
        const bool slips = seed % 2 == 1 && step == 4 && holders.size() > 1;
        const int skipper = slips ? holders[below(static_cast<int>(holders.size()))] : -1;
        if (rank == 0) has_slip = has_slip || slips;
        if (rank != skipper && (part.local().numel() > 0 || own() % 2 == 0))
          part[Ellipsis()] += full({}, step);
        for (int i = row; i < kRows; i += stride) {
          for (int j = column; j < column + width; ++j) expected[i * kColumns + j] += step;
        }
        if (step % 2 == 0) x = x * 1;
      }
      EXPECT_EQ(values_of(x), expected) << "seed " << seed;
    });
    refused += has_slip ? 1 : 0;
    for (const std::string& error : errors) EXPECT_EQ(error.empty(), !has_slip) << seed << error;
  }
  EXPECT_GT(refused, 15);
}

TEST(History, AllowsWhatMixesNoData) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const int rank = mesh.context().rank();
    const DistTensor x = distribute(counting({6}), mesh, {Shard(0)});
    const DistTensor scratch = empty_like(x);
    if (rank == 0) {
      add_out(scratch, x, sum(x * 3, {}, true).local());
      item(full({1}, 7, mesh, {Replicate()}));
    }
    EXPECT_THAT(values_of(copy_(scratch, x) + flip(x, {0})), Each(5));

    x[Slice(2 * rank, 2 * rank + 2)] = full({2}, rank, DType::int64);
    x.local() += 10 * rank;
    EXPECT_THAT(values_of(x), ElementsAre(0, 0, 11, 11, 22, 22));

    const DenseTensor array = counting({6, 2});
    const DenseTensor own = rank == 1 ? transpose(contiguous(transpose(array))) : array;
    const DistTensor y = distribute(own, mesh, {Shard(0)}) * 1.0 - own;
    EXPECT_THAT(values_of(rank == 2 ? y + 1 : y + 1.0), Each(1));
  });
}

TEST(History, ComparesATensorOnlyWithinItsMesh) {
  on_ranks(4, [](const Context& ctx) {
    const ProcessMesh low(ctx, {2}, {}, std::vector{0, 1});
    const ProcessMesh high(ctx, {2}, {}, std::vector{3, 2});
    const ProcessMesh all(ctx, {4});
    const auto made_by_members = [](const ProcessMesh& mesh) {
      if (mesh.position() < 0) return empty({4}, mesh, {Shard(0)}, DType::int64);
      DistTensor x = distribute(counting({4}), mesh, {Shard(0)}) + 1;
      x[0] = 9;
      return x;
    };
    const DistTensor source = made_by_members(low);
    const DistTensor moved = reshard(source, {Shard(0)}, all);
    EXPECT_THAT(values_of(moved * 2), ElementsAre(18, 4, 6, 8));
    // These move no data, so the other ranks learn nothing of the source.
    EXPECT_THAT(values_of(reshard(source, {Shard(0, {2, 2, 0, 0})}, all)), ElementsAre(9, 2, 3, 4));
    const DistTensor whole = reshard(moved, {Shard(0, {2, 2, 0, 0})});
    whole[Slice(1, 3)] = 0;
    EXPECT_THAT(values_of(reshard(reshard(whole, {Shard(0)}, low), {Shard(0)}, all)),
                ElementsAre(9, 0, 0, 4));

    const DistTensor target = made_by_members(high);
    copy_(target[Slice(1, {})], source[Slice({}, 3)]);
    EXPECT_THAT(values_of(reshard(target, {Replicate()}, all)), ElementsAre(9, 9, 2, 3));
  });
}

TEST(History, DistributeComparesEveryElementAndLeavesTheContextUsable) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DenseTensor array = zeros({300, 300});
    if (mesh.position() == 2) array[{299, 0}] = 1;
    EXPECT_THAT([&] { distribute(transpose(array), mesh, {Replicate()}); },
                ThrowsMessage<ValueError>(HasSubstr("ranks 0 and 2 passed different values")));
    EXPECT_EQ(item(sum(distribute(array, mesh, {Shard(0)}, 2)))->to<int>(), 1);
  });
}

TEST_F(Histories, AKernelsExceptionReachesTheRanksThatWouldGetItsOutput) {
  register_picky_kernel();
  // The output is written in place, by one rank alone, or moved into place.
  for (const char* layout : {"S0", "S0[0,6,0]", "S1"}) {
    const auto errors = errors_of({3}, 1, [&](const ProcessMesh& mesh, int /*odd*/) {
      const Placements placements = parse_placements(layout);
      const DistTensor y = zeros({6, 6}, mesh, placements);
      const DistTensor x = ones_like(y);
      x[2] = -1;  // The kernel gets this row on rank 1.
      try {
        call_kernel("picky", {x, y});
      } catch (const CommError&) {
        throw;
      } catch (const std::runtime_error& error) {
        EXPECT_STREQ(error.what(), "a negative input");
      }
      gather(y + 1);
    });
    EXPECT_THAT(errors, Each(HasSubstr("rank 1 failed in picky: a negative input"))) << layout;
  }
}

TEST_F(Histories, AKernelsExceptionReachesTheRanksThatHoldNoneOfAPartialOutput) {
  register_picky_kernel();
  const auto errors = errors_of({2, 2}, -1, [](const ProcessMesh& mesh, int /*odd*/) {
    const DistTensor x = full({1, 2}, -1, mesh, {Shard(0), Replicate()});
    const DistTensor y = zeros({1, 2}, mesh, {Shard(0), Partial()});
    const auto call = [&] { call_kernel("picky", {x, y}); };
    if (y.local().numel() > 0) {
      EXPECT_THROW(call(), std::runtime_error);
    } else {
      call();
    }
    gather(y);
  });
  EXPECT_THAT(errors, Each(HasSubstr("rank 0 failed in picky: a negative input")));
}

TEST_F(Histories, AKernelsExceptionExplainsTheStepThatItsRankSkipped) {
  register_picky_kernel();
  const auto errors = errors_of({3}, 1, [](const ProcessMesh& mesh, int odd) {
    const DistTensor x = square(mesh);
    if (odd != 0) x.local() *= -1;
    try {
      gather(call_op("picky", {x})[0]);
    } catch (const CommError&) {
      throw;
    } catch (const std::runtime_error&) {
      mesh.context().barrier();
    }
  });
  EXPECT_THAT(errors, Each(HasSubstr("rank 1 failed in picky: a negative input")));
}

TEST_F(Histories, AKernelThatThrowsOnAllRanksOrInALoneCallBreaksNothing) {
  register_picky_kernel();
  const auto errors = errors_of({3}, 1, [](const ProcessMesh& mesh, int odd) {
    const DistTensor y = square(mesh);
    EXPECT_THROW(call_kernel("picky", {square(mesh, -1), y}), std::runtime_error);
    if (odd != 0) {
      EXPECT_THROW(call_op("picky", {square(mesh, -1)}), std::runtime_error);
    }
    EXPECT_THAT(values_of(y), Each(1));
  });
  EXPECT_THAT(errors, Each(""));
}

TEST_F(Histories, TwoThreadsThatCommunicateAtOnceFailOnEveryRank) {
  std::latch over(1);
  run_threads(2, [&](const Context& ctx) {
    const DistTensor x = square(ProcessMesh(ctx, {2}));
    const auto is_refused = ThrowsMessage<CommError>(HasSubstr("from two threads at once"));
    if (ctx.rank() == 0) {
      std::jthread second([&] { EXPECT_THAT([&] { ctx.barrier(); }, is_refused); });
      EXPECT_THAT([&] { gather(x); }, is_refused);
      second.join();
      over.count_down();
    }
    over.wait();
    EXPECT_THAT([&] { gather(x); }, is_refused);
  });
}

TEST_F(Histories, ThreadsMayTakeTurnsAndComputeLocallyAtOnce) {
  run_threads(2, [](const Context& ctx) {
    const DistTensor x = square(ProcessMesh(ctx, {2}));
    const auto count_up = [&] {
      DistTensor total = x;
      for (int step = 1; step < 100; ++step) {
        total = total +
                reshard(ones({step + 6, 6}, {ctx, {2}}, {Replicate()})[Slice(0, 6)], {Shard(0)});
      }
      EXPECT_THAT(to_vector<int>(total.local()), Each(100));
    };
    {
      const std::jthread second(count_up);
      const std::jthread third(count_up);
      for (int step = 0; step < 20; ++step) EXPECT_THAT(values_of(x), Each(1));
    }
    std::jthread([&] { EXPECT_THAT(values_of(x), Each(1)); }).join();
  });
}

}  // namespace
}  // namespace stridemesh::test
