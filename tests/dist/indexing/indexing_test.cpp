#include "dist/fixtures.h"

namespace stridemesh::test {
namespace {

DenseTensor list(const Ints& values) { return from_vector(values); }

DistTensor sharded(const DenseTensor& unsharded, const ProcessMesh& mesh) {
  return distribute(unsharded, mesh, {Shard(0)});
}

/// On meshes of one axis with these sizes, on the CPU and on the test device.
void on_lines(const Ints& sizes, const std::function<void(const ProcessMesh&)>& body) {
  for (const std::int64_t ranks : sizes) {
    on_mesh({ranks}, body);
    on_mesh({ranks}, body, on_test_device());
  }
}

TEST(ShardedIndexing, InputsAreReadBeforeAnyWrite) {
  on_lines({1, 3}, [](const ProcessMesh& mesh) {
    const DistTensor x = sharded(list({1, 2, 4, 8, 16, 32, 64}), mesh);
    index_put_(x, {sharded(list({1, 2, 3, 4, 5, 6}), mesh)}, x[Slice({}, -1)], true);
    EXPECT_EQ(values_of(x), (Ints{1, 3, 6, 12, 24, 48, 96}));

    const DistTensor y = sharded(list({1, 2, 3, 4, 0}), mesh);
    index_put_(y, {y}, flip(y, {0}));
    EXPECT_EQ(values_of(y), (Ints{1, 0, 4, 3, 2}));

    const DistTensor mask = sharded(to(list({1, 0, 1, 1}), DType::bool_), mesh);
    index_put_(mask, {flip(mask, {0})}, false);
    EXPECT_EQ(values_of(mask), (Ints{0, 0, 1, 0}));

    EXPECT_REFUSED(ValueError, "overlaps itself", index_put_(expand(y, {2, 5}), {list({0})}, 1));
    EXPECT_REFUSED(ValueError, "read-only", fill_(y[list({0})], 1));
  });
}

TEST(ShardedIndexing, IndicesWrapAndAreCheckedOnAllRanks) {
  on_lines({1, 3}, [](const ProcessMesh& mesh) {
    const DistTensor x = zeros({7}, mesh, {Shard(0)}, DType::int32);
    index_put_(x, {list({6, 0, 3, -2})}, list({1, 2, 3, 4}));
    const Ints expected{2, 0, 0, 3, 0, 4, 1};
    EXPECT_EQ(values_of(x), expected);

    constexpr std::string_view kText = "index 7 is out of range for axis 0 of size 7";
    const DistTensor bad = sharded(list({1, 7}), mesh);  // Only one rank sees the 7.
    EXPECT_REFUSED(IndexError, kText, index_put_(x, {list({1, 7})}, 9));
    EXPECT_REFUSED(IndexError, kText, index_put_(x, {bad}, 9, true));
    EXPECT_REFUSED(IndexError, kText, x[bad]);
    EXPECT_REFUSED(IndexError, kText, reshard(x, {Replicate()})[bad]);
    EXPECT_REFUSED(IndexError, kText, embedding_sparse_grad(x, bad, bad));
    EXPECT_REFUSED(IndexError, kText, validate(DistSelectedRows(bad, bad, 7)));
    EXPECT_EQ(values_of(x), expected);

    const UncheckedIndices unchecked;
    index_put_(x, {bad}, 9);
    EXPECT_EQ(values_of(x), (Ints{2, 9, 0, 3, 0, 4, 1}));
    EXPECT_EQ(values_of(x[bad]), (Ints{9, 0}));
  });
}

TEST(ShardedIndexing, ABadIndexLeavesRanksOutsideTheTablesMeshInStep) {
  on_ranks(2, [](const Context& ctx) {
    const ProcessMesh here(ctx, {1}, {}, {{0}});
    const ProcessMesh there(ctx, {1}, {}, {{1}});
    const DistTensor w = sharded(zeros({4, 1}), here);
    EXPECT_REFUSED(IndexError, "index 9",
                   index_put_(w, {list({1, 9})}, sharded(full({2, 1}, 1), there)));
    index_put_(w, {list({1, 2})}, sharded(full({2, 1}, 2), there));
    EXPECT_TRUE(has_value(w, {4, 1}, {0, 2, 2, 0}));

    const DistTensor dout = sharded(full({2, 1}, 1), here);
    EXPECT_REFUSED(IndexError, "index 9", embedding_sparse_grad(w, dout, list({1, 9})));
    EXPECT_TRUE(has_value(embedding_sparse_grad(w, dout, list({3, 3})).rows(), {1}, {3}));
  });
}

TEST(ShardedIndexing, GradientsAddUpAndFollowTheWinner) {
  on_lines({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = sharded(counting({5}), mesh);
    const DistTensor ids = sharded(list({4, 1, 4, 4, -1}), mesh);
    const DistTensor dout = sharded(list({1, 2, 4, 8, 16}), mesh);
    EXPECT_EQ(values_of(index_get_grad(x, dout, {ids})), (Ints{0, 2, 0, 0, 29}));
    EXPECT_EQ(values_of(embedding_grad(x, dout, ids)), (Ints{0, 2, 0, 0, 29}));
    const DistTensor ones = full({3, 3}, 1, mesh, {Shard(0)}, DType::int64);
    EXPECT_EQ(values_of(unfold_grad(x, ones, 0, 3, 1)), (Ints{1, 2, 3, 2, 1}));

    const std::pair<DistTensor, DistTensor> put = index_put_grad(x, dout, {ids}, x);
    EXPECT_EQ(values_of(put.first), (Ints{1, 0, 4, 8, 0}));
    EXPECT_EQ(values_of(put.second), (Ints{0, 2, 0, 0, 16}));
    EXPECT_EQ(values_of(index_add_grad(x, dout, 0, ids, x, 2).second), (Ints{32, 4, 32, 32, 32}));
  });
}

TEST(ShardedIndexing, AMaskGivesRaggedShardsAndMovesNothing) {
  on_lines({3}, [](const ProcessMesh& mesh) {
    const DistTensor x = sharded(counting({6, 2}), mesh);
    const DistTensor mask = sharded(to(list({1, 1, 0, 0, 0, 1}), DType::bool_), mesh);
    const DistTensor picked = [&] {
      const NoCommunication local = no_communication(mesh.context());
      index_put_(x, {mask, 1}, -1);
      EXPECT_REFUSED(ValueError, "no_communication()", x[sharded(list({0, 2, 0}), mesh)]);
      return x[mask];
    }();
    EXPECT_EQ(picked.dist_attr(), DistAttr(mesh, {3, 2}, {Shard(0, {2, 0, 1})}));
    EXPECT_EQ(values_of(picked), (Ints{0, -1, 2, -1, 10, -1}));
    EXPECT_EQ(values_of(nonzero(x[{Slice({}, 2)}])), (Ints{0, 1, 1, 0, 1, 1}));
    EXPECT_EQ(nonzero(x[{1, 0}]).shape(), (Dims{1, 0}));
  });
}

TEST(ShardedIndexing, HalvesAreSummedInFloat32AcrossRanks) {
  on_lines({1, 4}, [](const ProcessMesh& mesh) {
    // In bfloat16 256 + 1 is 256, and each rank's sum of 257 would round too.
    const DistTensor x = full({4}, 252, mesh, {Shard(0)}, DType::bfloat16);
    index_put_(x, {zeros({4 * 257}, mesh, {Shard(0)}, DType::uint8)}, 1, true);
    EXPECT_EQ(values_of(x), (Ints{1280, 252, 252, 252}));
  });
}

TEST(ShardedIndexing, PartialMaxIsReducedAndOverwritten) {
  on_lines({2}, [](const ProcessMesh& mesh) {
    const DenseTensor own = list(mesh.position() == 0 ? Ints{5, -9} : Ints{1, -2});
    const DistTensor x = from_local(to(own, mesh.context().device()), mesh, {Partial("max")});
    EXPECT_EQ(values_of(x[list({1, 0})]), (Ints{-2, 5}));
    EXPECT_EQ(values_of(index_put_(x, {list({1})}, -7)), (Ints{5, -7}));
    EXPECT_REFUSED(ValueError, "reshard()", index_put_(x, {list({1})}, 1, true));
  });
}

TEST(ShardedIndexing, NothingGrowsWithTheTable) {
  on_lines({2}, [](const ProcessMesh& mesh) {
    constexpr std::int64_t kHeight = std::int64_t{1} << 40;
    const DenseTensor shard = to(list({mesh.position()}), mesh.context().device());
    const DistTensor table = from_local(expand(shard, {kHeight / 2}), mesh, {Shard(0)});
    const DistTensor ids = sharded(list({-1, 3, 3, kHeight / 2}), mesh);
    EXPECT_EQ(values_of(embedding(table, ids)), (Ints{1, 0, 0, 1}));
    const DistSelectedRows grad =
        embedding_sparse_grad(table, sharded(list({1, 2, 4, 8}), mesh), ids);
    EXPECT_EQ(values_of(grad.rows()), (Ints{3, kHeight / 2, kHeight - 1}));
    EXPECT_EQ(values_of(grad.values()), (Ints{6, 8, 1}));
    EXPECT_EQ(grad.values().local().size(0), mesh.position() + 1);
  });
}

TEST(ShardedIndexing, BatchesAreShardedBetweenSequences) {
  on_lines({3}, [](const ProcessMesh& mesh) {
    const DenseTensor batch = counting({9}).with_lod(LoD::from_lengths({{4, 1, 1, 0, 3}}));
    const DistTensor ids = distribute_sequences(batch, mesh);
    EXPECT_EQ(ids.dist_attr(), DistAttr(mesh, {9}, {Shard(0, {4, 2, 3})}));
    const DistTensor rows = embedding(sharded(counting({9, 2}), mesh), ids);
    ASSERT_NE(rows.local().lod(), nullptr);
    EXPECT_EQ(rows.local().lod()->lengths()[0],
              (LoD::Levels{{4}, {1, 1}, {0, 3}}[mesh.position()]));
    EXPECT_EQ(flip(rows, {0}).local().lod(), nullptr);
    EXPECT_REFUSED(ValueError, "no LoD", distribute_sequences(batch.without_lod(), mesh));
  });
}

}  // namespace
}  // namespace stridemesh::test
