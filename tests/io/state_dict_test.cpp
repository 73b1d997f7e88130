#include <cmath>
#include <limits>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/io/state_dict.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"
#include "support/ranks.h"

namespace stridemesh::test {
namespace {

using ::testing::ElementsAre;

TEST(StateValues, ComeBackAsTheyWere) {
  EXPECT_EQ(StateValue(std::numeric_limits<std::int64_t>::min()).to_int(), INT64_MIN);
  EXPECT_EQ(StateValue(0.1).to_double(), 0.1);
  EXPECT_EQ(StateValue(2.0).json(), "2.0");
  EXPECT_EQ(StateValue(-INFINITY).to_double(), -INFINITY);
  EXPECT_TRUE(std::isnan(StateValue(NAN).to_double()));
  EXPECT_EQ(StateValue("a\"\n\xc3\xa9").to_text(), "a\"\n\xc3\xa9");
  EXPECT_TRUE(StateValue(true).to_bool());
  EXPECT_THAT([] { StateValue(2.5).to_int(); }, fails_with<TypeError>("'2.5' is not an integer"));
}

/// Two pipeline stages of two ranks, with a weight of each, one that both have, and a tied one.
StateDict stage_of(const Context& ctx, std::uint64_t seed, const Placement& placement) {
  const int stage = ctx.rank() / 2;
  const ProcessMesh mesh(ctx, {2}, {}, {{2 * stage, 2 * stage + 1}});
  const auto put = [&](std::uint64_t key) {
    return distribute(noise({5, 6}, DType::int16, seed + key), mesh, {placement});
  };
  DistTensorMap weights{{detail::concat("layer", stage), put(stage)}, {"shared", put(2)}};
  if (stage == 0) weights.emplace("tied", weights.at("layer0"));
  StateDict state;
  state.add("model", weights);
  state.add("buffer", to(noise({3}, DType::int32, seed), ctx.device()));
  state.add("rng", PerRank{noise({4}, DType::uint8, seed + ctx.rank())});
  state.add("position", PerRank{seed + ctx.rank()});
  state.add("step", seed);
  return state;
}

void expect_equal_states(const StateDict& a, const StateDict& b) {
  EXPECT_TRUE(a.values() == b.values());
  for (std::size_t i = 0; i < a.tensors().entries().size(); ++i) {
    const detail::TransferEntry& entry = a.tensors().entries()[i];
    EXPECT_EQ(bytes_of(entry.local), bytes_of(b.tensors().entries()[i].local)) << entry.name;
  }
}

TEST(StateDict, StagesSaveInTheBackgroundAndLoadInAnotherLayout) {
  on_ranks(4, [](const Context& ctx) {
    const std::filesystem::path run = scratch_folder() / "run";
    for (const std::uint64_t step : {8, 9, 10}) {
      const StateDict state = stage_of(ctx, step, Shard(step % 2));
      save_async(ctx, run / detail::concat("step-", step, "/"), state, {.keep_last = 2});
      for (const detail::TransferEntry& entry : state.tensors().entries()) fill_(entry.local, 0);
    }
    EXPECT_EQ(latest_checkpoint(ctx, run), run / "step-10");
    EXPECT_THAT(names_in(run), ElementsAre("step-10", "step-9"));
    EXPECT_THAT(inspect(run / "step-9").tensors, ::testing::SizeIs(4 + 4));

    for (const std::uint64_t step : {9, 10}) {
      StateDict state = stage_of(ctx, 0, Shard(1));
      const SkippedKeys skipped = load_into(ctx, run / detail::concat("step-", step), state);
      EXPECT_TRUE(skipped.missing_keys().empty() && skipped.unexpected_keys().empty());
      expect_equal_states(state, stage_of(ctx, step, Shard(1)));
    }
  });
}

TEST(StateDict, WhatShouldBeEqualIsCompared) {
  on_ranks(4, [](const Context& ctx) {
    const std::filesystem::path path = scratch_folder() / "x";
    const auto saving = [&](const StateDict& state) { return [&] { save(ctx, path, state); }; };
    StateDict state = stage_of(ctx, 1, Shard(0));
    state.add("step", ctx.rank() == 3 ? 2 : 1);
    EXPECT_THAT(saving(state), fails_with<ValueError>("'step' is '1' on rank 0 but '2' on rank 3"));
    state.add("step", 1);
    if (ctx.rank() == 3) fill_(state.tensors().entries()[1].local[0][0], 7);
    EXPECT_THAT(saving(state), fails_with<ValueError>("'model.shared' counts as replicated, but "
                                                      "its values on ranks 0 and 2 differ"));
    EXPECT_THAT(names_in(scratch_folder()), ElementsAre());
  });
}

TEST(StateDict, BlocksMayOverlapButLeaveNoGap) {
  on_ranks(3, [](const Context& ctx) {
    const std::filesystem::path path = scratch_folder() / "x";
    const DenseTensor whole = noise({4, 7}, DType::int16);
    const auto columns = [&](const DenseTensor& x, std::int64_t width) {
      StateDict state;
      state.add({narrow(x, 1, 2 * ctx.rank(), width), "x", {4, 7}, {0, 2 * ctx.rank()}});
      return state;
    };
    EXPECT_THAT([&] { save(ctx, path, columns(whole, 2)); },
                fails_with<ValueError>("no rank holds"));
    save(ctx, path, columns(to(whole, ctx.device()), 3));
    EXPECT_EQ(bytes_of(load(path).at("x")), bytes_of(whole));

    StateDict state = columns(zeros({4, 7}, DType::int16, ctx.device()), 1);
    load_into(ctx, path, state);
    expect_equal_states(state, columns(whole, 1));
    ctx.barrier();
    if (ctx.rank() == 0) {
      std::string bytes = read_file(path);
      bytes[bytes.size() - 3] ^= 1;  // No rank wants this element.
      write_file(path, bytes);
    }
    ctx.barrier();
    EXPECT_THAT([&] { load_into(ctx, path, state); }, fails_with<IoError>("'x' does not match"));
  });
}

}  // namespace
}  // namespace stridemesh::test
