// Ranks that should see the same files, and may not.

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"
#include "support/ranks.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using ::testing::Each;
using ::testing::ElementsAre;

/// Ranks 0 and 1 share a host, and rank 2 has a copy of its own.
fs::path host_copy(const Context& ctx, const DenseTensor& x, const Metadata& metadata,
                   bool has_same_time) {
  fs::path path = scratch_folder() / (ctx.rank() < 2 ? "first" : "second");
  ctx.barrier();
  if (ctx.rank() != 1) {
    save(path, {{"small", ones({2}, DType::int32)}, {"x", x}}, {.metadata = metadata});
    const std::chrono::sys_seconds time(std::chrono::hours(has_same_time ? 0 : ctx.rank()));
    fs::last_write_time(path, std::chrono::file_clock::from_sys(time));
  }
  ctx.barrier();
  return path;
}

TEST(HostCopies, MustHoldTheSameCheckpoint) {
  on_ranks(3, [](const Context& ctx) {
    constexpr std::int64_t kCount = 200'000;
    const ProcessMesh mesh(ctx, {3});
    const DenseTensor unsharded = noise({kCount}, DType::int32);
    const DistTensor target = zeros({kCount}, mesh, {Shard(0)}, DType::int32);
    const auto expect_refused = [&](const fs::path& path, const std::string& what) {
      EXPECT_THAT(
          [&] {
            load_into(path, {{"x", target}});
          },
          fails_with<IoError>("ranks 0 and 2 find different " + what));
      EXPECT_THAT(to_vector<int>(target.local()), Each(0));
    };

    for (const std::int64_t place : {std::int64_t{0}, std::int64_t{70'000}, kCount - 1}) {
      const DenseTensor mine = clone(unsharded);
      if (ctx.rank() == 2) fill_(mine[place], 7);
      expect_refused(host_copy(ctx, mine, {}, false), "values");
    }
    expect_refused(host_copy(ctx, noise({kCount}, DType::int32, ctx.rank()), {}, true), "values");
    expect_refused(host_copy(ctx, unsharded, {{"step", std::to_string(ctx.rank())}}, true),
                   "metadata");

    for (const bool has_same_time : {false, true}) {
      const DistTensorMap loaded =
          load(host_copy(ctx, unsharded, {}, has_same_time), mesh, {{"x", {Shard(0)}}});
      EXPECT_TRUE(bytes_of(gather(loaded.at("x"))) == bytes_of(unsharded));
    }
  });
}

TEST(HostCopies, ASaveDuringALoadLeavesEveryRankTheOldValues) {
  on_ranks(2, [](const Context& ctx) {
    const fs::path path = scratch_folder() / "x";
    const ProcessMesh mesh(ctx, {2});
    const auto filled = [&](int value) { return full({2}, value, mesh, {Shard(0)}, DType::int32); };
    save(path, {{"a", filled(1)}, {"b", filled(1)}, {"c", filled(1)}});
    const DistTensorMap targets{{"a", filled(0)}, {"b", filled(0)}, {"d", filled(0)}};
    const Progress replace = [&](auto...) {
      const DenseTensor next = full({2}, 2, DType::int32);
      save(path, {{"a", next}, {"b", next}, {"c", next}});
    };
    const SkippedKeys skipped = load_into(path, targets, {.strict = false, .progress = replace});
    for (const char* name : {"a", "b"}) {
      EXPECT_THAT(to_vector<int>(gather(targets.at(name))), ElementsAre(1, 1));
    }
    EXPECT_THAT(skipped.missing_keys(), ElementsAre("d"));
    EXPECT_THAT(skipped.unexpected_keys(), ElementsAre("c"));
  });
}

}  // namespace
}  // namespace stridemesh::test
