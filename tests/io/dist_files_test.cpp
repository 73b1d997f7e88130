#include <algorithm>
#include <fstream>
#include <numeric>
#include <random>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/transform/creation.h>

#include "io/raw_files.h"
#include "support/ranks.h"
#include "support/test_device.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;

void put(const Context& ctx, const fs::path& path, const std::string& bytes) {
  ctx.barrier();
  if (ctx.rank() == 0) write_file(path, bytes);
  ctx.barrier();
}

/// Compares this rank's shard with the elements of `unsharded` that it should hold.
void expect_shard_of(const DistTensor& x, const DenseTensor& unsharded) {
  ASSERT_EQ(x.shape(), unsharded.shape());
  if (!x.has_local()) return;
  std::vector<IndexSet> held(x.ndim());
  for (int d = 0; d < x.ndim(); ++d) held[d] = x.dist_attr().held(x.context().rank(), d);
  const std::string all = bytes_of(unsharded);
  const std::int64_t size = element_size(unsharded.dtype());
  std::string expected;
  for (std::int64_t i = 0; i < unsharded.numel(); ++i) {
    bool is_held = true;
    std::int64_t rest = i;
    for (int d = x.ndim() - 1; d >= 0; rest /= x.shape()[d--]) {
      is_held = is_held && held[d].contains(rest % x.shape()[d]);
    }
    if (is_held) expected.append(all, i * size, size);
  }
  EXPECT_TRUE(bytes_of(x.local()) == expected) << to_string(x.dist_attr());
}

/// Saves `x`, which equals `unsharded`, then loads other values into it from a file in either
/// order.
void check_both_ways(const DistTensor& x, const DenseTensor& unsharded, const std::string& descr) {
  const fs::path path = scratch_folder() / "x.npy";
  save_npy(path, x);
  const std::string saved = read_file(path);
  EXPECT_TRUE(saved.ends_with("\n" + bytes_of(unsharded))) << to_string(x.dist_attr());
  EXPECT_EQ(inspect(path).tensors.at(0).shape, unsharded.shape());

  Dims reversed;
  for (int d = x.ndim() - 1; d >= 0; --d) reversed.push_back(d);
  for (const bool fortran : {false, true}) {
    const DenseTensor next = noise(x.shape(), x.dtype(), fortran ? 1 : 2);
    const std::string data = bytes_of(fortran ? permute(next, reversed) : next);
    put(x.context(), path, npy_bytes(descr, fortran, x.shape(), data));
    load_npy_into(path, x);
    expect_shard_of(x, next);
  }
}

template <class Tensor>
Tensor random_view(Tensor x, std::mt19937 random) {
  for (int step = 0; step < 2 && x.ndim() > 0; ++step) {
    const auto dim = static_cast<int>(random() % x.ndim());
    const auto kind = random() % 6;
    if (kind == 0) x = flip(x, {dim});
    if (kind == 1) x = slice(x, dim, Slice(1, {}, 2));
    if (kind == 2) x = transpose(x, 0, dim);
    if (kind == 3 && x.shape()[dim] > 0) x = select(x, dim, -1);
  }
  return x;
}

void check_random_layout(const Context& ctx, std::uint32_t seed) {
  SCOPED_TRACE(seed);
  std::mt19937 random(seed);
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  std::vector<int> ranks(ctx.world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::shuffle(ranks.begin(), ranks.end(), random);
  if (ranks.size() > 1 && below(4) == 0) ranks.pop_back();
  const ProcessMesh mesh(ctx, ranks.size() == 4 ? Dims{2, 2} : Dims{std::ssize(ranks)}, {}, ranks);

  Dims shape;
  for (int d = below(4); d >= 0; --d) shape.push_back(below(20) == 0 ? 0 : 1 + below(7));
  Placements placements(mesh.ndim(), Replicate());
  for (Placement& placement : placements) {
    if (below(4) != 0) placement = Shard(below(shape.ndim()));
  }
  const bool wide = below(2) == 0;
  const DenseTensor unsharded = noise(shape, wide ? DType::complex128 : DType::int16, seed);
  const fs::path path = scratch_folder() / "base.npy";
  put(ctx, path, npy_bytes(wide ? "<c16" : "<i2", false, shape, bytes_of(unsharded)));
  const DistTensor base = load_npy(path, mesh, placements);
  EXPECT_EQ(base.dist_attr(), DistAttr(mesh, shape, placements));
  expect_shard_of(base, unsharded);
  check_both_ways(random_view(base, random), random_view(unsharded, random), wide ? "<c16" : "<i2");
}

TEST(DistFiles, RandomViewsOnRandomMeshes) {
  std::uint32_t seed = 0;
  for (const int ranks : {1, 3, 4}) {
    for (const Device device : {Device::cpu(), test_device()}) {
      for (const std::int64_t staging : {400, 1 << 20}) {
        seed += 100;
        on_ranks(ranks,
                 [&](const Context& ctx) {
                   for (int i = 0; i < 12; ++i) check_random_layout(ctx, seed + i);
                 },
                 {.device = device, .context = {.staging_bytes = staging}});
      }
    }
  }
}

TEST(DistFiles, ShardsThatRepeatWithAPeriod) {
  for (const std::int64_t staging : {200, 1 << 20}) {
    on_ranks(
        4,
        [](const Context& ctx) {
          const ProcessMesh mesh(ctx, {2, 2});
          const DenseTensor unsharded = noise({5, 7, 3}, DType::int32);
          for (const Dims& shape : {Dims{35, 3}, Dims{105}}) {
            const DistTensor x = view(distribute(unsharded, mesh, {Shard(0), Shard(1)}), shape);
            check_both_ways(x[Slice(2, -1)], view(unsharded, shape)[Slice(2, -1)], "<i4");
          }
        },
        {.context = {.staging_bytes = staging}});
  }
}

TEST(DistFiles, LargeColumnShardsStayUnderTheStagingLimit) {
  constexpr std::int64_t kStaging = 1 << 20;
  on_ranks(3,
           [](const Context& ctx) {
             const ProcessMesh mesh(ctx, {3});
             const DenseTensor narrow_rows = noise({701, 499}, DType::int64);
             check_both_ways(distribute(narrow_rows, mesh, {Shard(1)}), narrow_rows, "<i8");
             // A quarter is left for the block that is being written.
             EXPECT_LE(ctx.stats().peak_staging_bytes, kStaging / 4 * 3);

             const NoCommunication long_runs_need_none(ctx);
             const DenseTensor wide_rows = noise({3, 100'001}, DType::int64);
             check_both_ways(distribute(wide_rows, mesh, {Shard(1)}), wide_rows, "<i8");
             check_both_ways(distribute(wide_rows, mesh, {Replicate()}), wide_rows, "<i8");
           },
           {.context = {.staging_bytes = kStaging}});
}

TEST(DistFiles, WorkWithAStagingLimitOfOneByte) {
  on_ranks(2,
           [](const Context& ctx) {
             const DenseTensor unsharded = noise({4, 4}, DType::int64);
             check_both_ways(distribute(unsharded, ProcessMesh(ctx, {2}), {Shard(1)}), unsharded,
                             "<i8");
           },
           {.context = {.staging_bytes = 1}});
}

TEST(DistFiles, AnEmptyShardHidesNoRealOne) {
  on_ranks(4, [](const Context& ctx) {
    const fs::path path = scratch_folder() / "x.safetensors";
    const DenseTensor unsharded = from_vector<int>({1, 2, 3, 4, 5, 6}, {2, 3});
    save(path, {{"x", distribute(unsharded, ProcessMesh(ctx, {2, 2}), {Shard(0), Shard(0)})}});
    const DistTensor x =
        load(path, ProcessMesh(ctx, {3}, {}, {{0, 1, 2}}), {{"x", {Shard(1)}}}).at("x");
    ASSERT_EQ(x.has_local(), ctx.rank() < 3);
    if (x.has_local()) {
      EXPECT_THAT(to_vector<int>(x.local()), ElementsAre(1 + ctx.rank(), 4 + ctx.rank()));
    }
  });
}

TEST(DistFiles, PartialIsReducedOnSaveAndPlacedOnceOnLoad) {
  on_ranks(4,
           [](const Context& ctx) {
             const fs::path path = scratch_folder() / "x.npy";
             const ProcessMesh mesh(ctx, {2, 2});
             for (const Dims& shape : {Dims{}, Dims{9, 11}}) {
               const DenseTensor partial_value =
                   full(shape, -1 - ctx.rank(), DType::int32, ctx.device());
               save_npy(path, from_local(partial_value, mesh, {Partial(), Partial()}));
               const std::vector<int> sums(shape.product(), -10);
               EXPECT_EQ(to_vector<int>(load_npy(path)), sums);
               for (const char* op : {"sum", "prod", "max", "min"}) {
                 const DistTensor x = load_npy(path, mesh, {Replicate(), Partial(op)});
                 EXPECT_EQ(to_vector<int>(gather(x)), sums) << op;
               }
             }
           },
           {.device = test_device(), .context = {.staging_bytes = 256}});
}

TEST(DistFiles, AFolderHoldsTensorsOfSeveralMeshes) {
  on_ranks(3, [](const Context& ctx) {
    const fs::path path = scratch_folder() / "modèle 1";
    const ProcessMesh all(ctx, {3});
    const ProcessMesh last(ctx, {1}, {}, {{2}});
    const DenseTensor a = noise({4, 5}, DType::bfloat16);
    const DenseTensor b = noise({7}, DType::float8_e5m2);
    std::int64_t reported = 0;
    save(path,
         {{"a", distribute(a, all, {Shard(1, {1, 0, 4})})}, {"b", distribute(b, last, {Shard(0)})}},
         {.max_file_bytes = 8, .progress = [&](std::int64_t done, std::int64_t total) {
            EXPECT_GE(done, std::exchange(reported, done));
            EXPECT_EQ(total, 47);
          }});
    EXPECT_EQ(reported, 47);
    EXPECT_EQ(names_in(path).size(), 3);

    const auto by_shape = [](const std::string&, const Dims& shape) {
      return shape.ndim() == 2 ? Placements{Shard(0)} : Placements{};
    };
    const DistTensorMap loaded = load(path, all, by_shape);
    EXPECT_EQ(loaded.at("a").dist_attr(), DistAttr(all, {4, 5}, {Shard(0)}));
    EXPECT_EQ(loaded.at("b").dist_attr(), DistAttr(all, {7}, {Replicate()}));
    expect_shard_of(loaded.at("a"), a);
    expect_shard_of(loaded.at("b"), b);
    EXPECT_EQ(load(path, all, {}, {.names = {{"b"}}}).size(), 1);

    const DistTensor wider = zeros({4, 5}, all, {Shard(1)}, DType::float64);
    load_into(path, {{"a", wider}});
    expect_shard_of(wider, to(a, DType::float64));
  });
}

TEST(DistFiles, AllRanksThrowAndNothingChanges) {
  on_ranks(3, [](const Context& ctx) {
    const fs::path path = scratch_folder() / "x";
    const ProcessMesh mesh(ctx, {2}, {}, {{1, 2}});
    const DenseTensor unsharded = noise({4, 6}, DType::int32);
    const DistTensor x = distribute(unsharded, mesh, {Shard(1)});
    const DistTensor y = zeros({4, 6}, mesh, {Shard(1)}, DType::int32);
    save(path, {{"a", x}, {"b", x}});
    const std::string before = read_file(path);
    const fs::path mine = ctx.rank() == 2 ? scratch_folder() / "other" : path;

    EXPECT_THAT([&] { load(mine, mesh); }, fails_with<IoError>("other: cannot open"));
    EXPECT_THAT(
        [&] {
          load(path, mesh, {{"c", {Shard(0)}}});
        },
        fails_with<ValueError>("no tensor 'c'"));
    EXPECT_THAT([&] { load(path, mesh, {{"b", {Shard(2)}}}); }, fails_with<IndexError>("'b'"));
    EXPECT_THAT(
        [&] {
          load(path, mesh, {{"b", {Shard(ctx.rank() % 2)}}});
        },
        fails_with<ValueError>("has the target 'b' as"));
    EXPECT_THAT(
        [&] {
          load_into(path, {{"a", y}, {"b", y[0]}});
        },
        fails_with<ValueError>("has shape (6,)"));
    EXPECT_THAT(
        [&] {
          load_into(path, {{"a", expand(y[0], {4, 6})}});
        },
        fails_with<ValueError>("overlaps"));
    EXPECT_THAT([&] { save(mine, {{"a", y}}); }, fails_with<ValueError>("ranks 0 and 2 disagree"));
    EXPECT_THAT([&] { save(path / "below", {{"a", y}}); }, fails_with<IoError>("Not a directory"));
    const Progress cancel = [&](std::int64_t, std::int64_t) {
      if (ctx.rank() == 1) throw IoError("cancelled");
    };
    EXPECT_THAT(
        [&] {
          save(path, {{"a", y}, {"b", y}}, {.progress = cancel});
        },
        fails_with<IoError>("cancelled"));
    {
      const NoCommunication guard(ctx);
      EXPECT_THROW(save_npy(path, y), ValueError);
    }
    ctx.barrier();
    expect_shard_of(y, zeros({4, 6}, DType::int32));
    EXPECT_EQ(read_file(path), before);
    EXPECT_THAT(names_in(scratch_folder()), ElementsAre("x"));
    expect_shard_of(load(path, mesh).at("b"), unsharded);
  });
}

TEST(DistFiles, OffsetsPassFourGibibytes) {
  on_ranks(2, [](const Context& ctx) {
    constexpr std::int64_t kGap = std::int64_t{5} << 30;
    const fs::path path = scratch_folder() / "sparse";
    const std::string header = safetensors_bytes(
        detail::concat(R"({"gap":{"dtype":"U8","shape":[)", kGap, R"(],"data_offsets":[0,)", kGap,
                       R"(]},"x":{"dtype":"U8","shape":[2,2],"data_offsets":[)", kGap, ",",
                       kGap + 4, "]}}"),
        "");
    if (ctx.rank() == 0) {
      write_file(path, header);
      fs::resize_file(path, header.size() + kGap);
      std::ofstream(path, std::ios::app) << "abcd";
    }
    ctx.barrier();
    const DistTensorMap loaded =
        load(path, ProcessMesh(ctx, {2}), {{"x", {Shard(1)}}}, {.names = {{"x"}}});
    EXPECT_EQ(bytes_of(loaded.at("x").local()), ctx.rank() == 0 ? "ac" : "bd");
  });
}

}  // namespace
}  // namespace stridemesh::test
