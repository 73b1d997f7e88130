#include <complex>

#include "fixtures.h"

namespace stridemesh::test {
namespace {

bool is_snapshot_of(const DistTensor& x, const Ints& values) {
  return values_of(x) == values && x.is_read_only();
}

TEST(Views, DecideFromTheGlobalShape) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({5, 3}), mesh, {Shard(0)});
    const DistTensor flat = reshape(x, {-1});
    EXPECT_TRUE(has_value(flat, {15}, iota(15)));
    EXPECT_EQ(flat.local().raw_data(), x.local().raw_data());
    EXPECT_TRUE(has_value(copy_(empty({15}, mesh, {Shard(0)}), flat), {15}, iota(15)));

    // The shard boundary moves from element 9 to the row that starts at 10, so one element travels.
    mesh.context().reset_stats();
    const DistTensor rows = reshape(x, {3, 5});
    EXPECT_EQ(total(mesh.context(), mesh.context().stats().bytes_sent), 8);
    EXPECT_TRUE(has_value(rows, {3, 5}, iota(15)));
    EXPECT_REFUSED(ValueError, "call clone()", fill_(rows[0], 1));
    EXPECT_REFUSED(ValueError, "read-only", fill_(rows.local(), 1));
    EXPECT_TRUE(is_snapshot_of(view(x, {3, 5}), iota(15)));
    EXPECT_REFUSED(ValueError, "call reshape()", view(transpose(x), {15}));
    EXPECT_TRUE(has_value(fill_(clone(rows), 4), {3, 5}, Ints(15, 4)));
  });
}

TEST(Views, AliasOnAllRanksOrOnNone) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({2, 6}), mesh, {Shard(1)});
    const DistTensor evens = x[{Slice(), Slice({}, {}, 2)}];
    const auto quiet = no_communication(mesh.context());
    EXPECT_TRUE(view(evens, {-1}).is_read_only());
    EXPECT_TRUE(reshape(evens, {-1}).is_read_only());
    EXPECT_FALSE(reshape(transpose(x), {-1}).is_read_only());  // One rank would copy too.
  });
}

TEST(Views, SliceOnTheGlobalLength) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({11}), mesh, {Shard(0)});
    EXPECT_EQ(values_of(x[Slice({}, {}, -1)][Slice(1, {}, 3)]), (Ints{9, 6, 3, 0}));
    const Slice leap(5, INT64_MAX, INT64_MAX);
    EXPECT_EQ(values_of(x[leap][Slice({}, {}, INT64_MIN)]), Ints{5});
    EXPECT_EQ(values_of(x[Slice(INT64_MIN, 2)]), (Ints{0, 1}));
    EXPECT_EQ(item(x[-2])->to<int>(), 9);
    EXPECT_REFUSED(ValueError, "step must not be 0", x[Slice({}, {}, 0)]);
    EXPECT_REFUSED(IndexError, "index 11 is out of range", x[11]);
    EXPECT_REFUSED(IndexError, "dim 1 is out of range", flip(x, {1}));
  });
}

TEST(Views, ReachCollectivesWithTheirStridesAndOffset) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({4, 5}), mesh, {Shard(0)});
    const DistTensor column = reshard(x[{Slice(), 3}], {Replicate()});
    EXPECT_EQ(to_vector<std::int64_t>(column.local()), (Ints{3, 8, 13, 18}));
  });
}

TEST(Views, TreatEmptyTensorsAsOrdinary) {
  on_mesh(
      {2},
      [](const ProcessMesh& mesh) {
        const DistTensor x = zeros({3, 0, 5}, mesh, {Shard(0)});
        EXPECT_REFUSED(ValueError, "could be any size", reshape(x, {0, -1}));
        EXPECT_TRUE(has_value(view(x, {5, 0}), {5, 0}, {}));
        const DistTensor seed = empty({3, 1, 5}, mesh, {Shard(0)});
        EXPECT_TRUE(has_value(expand_grad(seed, x, {3, 0, 5}), {3, 1, 5}, Ints(15, 0)));
      },
      on_test_device());
}

TEST(Views, FlattenTokensAndSplitFusedWeightsForFree) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const DistTensor tokens = distribute(counting({3, 5, 2}), mesh, {Shard(0), Shard(1)});
    const DistTensor qkv = distribute(counting({12, 4}), mesh, {Replicate(), Shard(0)});
    {
      const auto quiet = no_communication(mesh.context());
      const DistTensor flat = view(tokens, {15, 2});
      EXPECT_TRUE(view(flat, {3, 5, 2}).dist_attr() == tokens.dist_attr());
      flat[Slice(4, 6)] = -1;
      EXPECT_REFUSED(ValueError, "inside no_communication()", flat[Slice({}, {}, 2)]);
      const DistTensor key_heads = view(split(qkv, 4)[1], {2, 2, 4});
      key_heads[1] = -1;
      EXPECT_REFUSED(ValueError, "inside no_communication()", gather(flat));
    }
    Ints expected = iota(30);
    std::fill_n(expected.begin() + 8, 4, -1);
    EXPECT_EQ(values_of(tokens), expected);
    expected = iota(48);
    std::fill_n(expected.begin() + 24, 8, -1);
    EXPECT_EQ(values_of(qkv), expected);
  });
}

TEST(Views, UnfoldFetchesOnlyTheHalo) {
  on_mesh({4}, [](const ProcessMesh& mesh) {
    const Context& ctx = mesh.context();
    const DistTensor x = distribute(counting({8}), mesh, {Shard(0)});
    const DistTensor windows = unfold(x, 0, 6, 1);
    // Rank 0's windows reach over three more ranks. Rank 1 has one window, and the rest none.
    EXPECT_EQ(ctx.stats().bytes_received, 8 * (Ints{5, 4, 0, 0})[ctx.rank()]);
    EXPECT_EQ(values_of(windows[2]), (Ints{2, 3, 4, 5, 6, 7}));
    EXPECT_REFUSED(ValueError, "call clone()", fill_(windows[0], 0));
  });
}

TEST(Views, ReadComplexAsRealOnAnyStrides) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor pairs = distribute(counting({3, 2, 2}, DType::float32), mesh, {Shard(1)});
    const DistTensor z = flip(transpose(as_complex(pairs)), {1});
    EXPECT_EQ(values_of(imag(z)), (Ints{9, 5, 1, 11, 7, 3}));
    z[{1, 0}] = std::complex<float>(-1, -2);
    real(z)[{0, 2}] = -3;
    EXPECT_EQ(values_of(pairs), (Ints{-3, 1, 2, 3, 4, 5, 6, 7, 8, 9, -1, -2}));

    const DistTensor x = distribute(counting({4, 3}, DType::float32), mesh, {Shard(0)});
    EXPECT_REFUSED(ValueError, "multiple of 2", as_complex(x[{Slice(), Slice(0, 2)}]));
    EXPECT_REFUSED(ValueError, "offset must be", as_complex(x[{1, Slice(0, 2)}]));
    EXPECT_REFUSED(ValueError, "stride 1", as_complex(x[{Slice(), Slice({}, {}, 2)}]));
    for (const Placement& placement : Placements{Shard(2), Partial("max")}) {
      const DistTensor copy = as_complex(reshard(pairs, {placement}));
      EXPECT_TRUE(is_snapshot_of(as_real(copy), values_of(pairs)));
    }
    EXPECT_TRUE(is_snapshot_of(imag(reshard(z, {Partial("prod")})), values_of(imag(z))));
    // Even on one rank, but odd in the shard that starts at row 1.
    const DistTensor ragged = reshard(x, {Shard(0, {1, 3})});
    EXPECT_TRUE(is_snapshot_of(as_real(as_complex(ragged[{2, Slice(0, 2)}])), {6, 7}));
  });
}

TEST(Views, PairUpElementsOfEvenShards) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    // Rotary embeddings, on the keys of a fused projection that is sharded by heads.
    const DistTensor qk = distribute(counting({3, 16}, DType::float32), mesh, {Shard(1)});
    const DistTensor keys = view(qk[{Slice(), Slice(4, 12)}], {3, 2, 2, 2});
    EXPECT_EQ(values_of(imag(as_complex(keys))[1]), (Ints{21, 23, 25, 27}));
    EXPECT_EQ(view(qk, DType::float64).local().shape(), (Dims{3, 4}));

    const DistTensor odd = distribute(counting({2, 6}, DType::float32), mesh, {Shard(1)});
    const DistTensor shifted = odd[{Slice(), Slice(1, 5)}];
    EXPECT_EQ(values_of(real(as_complex(view(clone(shifted), {2, 2, 2})))), (Ints{1, 3, 7, 9}));

    const DenseTensor bytes = zeros({9}, DType::uint8);
    const DenseTensor borrowed =
        from_blob(bytes.raw_data() + mesh.context().rank(), DType::uint8, {8});
    EXPECT_TRUE(
        is_snapshot_of(view(from_local(borrowed, mesh, {Shard(0)}), DType::float64), {0, 0}));
  });
}

TEST(Views, ReshapeNeverPilesATensorUpOnAFewRanks) {
  on_mesh({6}, [](const ProcessMesh& mesh) {
    const DistTensor halves = reshape(distribute(counting({24, 2}), mesh, {Shard(0)}), {2, 12, 2});
    EXPECT_EQ(halves.local().shape(), (Dims{2, 2, 2}));
    EXPECT_TRUE(has_value(halves, {2, 12, 2}, iota(48)));
  });
}

TEST(Views, ReadBytesAsAnotherDtype) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor words = distribute(counting({2, 3}, DType::int16), mesh, {Shard(1)});
    const DistTensor bytes = view(words, DType::uint8);
    EXPECT_TRUE(has_value(bytes, {2, 6}, {0, 0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0}));
    bytes[{1, 5}] = 1;
    EXPECT_TRUE(has_value(view(bytes, DType::int16), {2, 3}, {0, 1, 2, 3, 4, 261}));
    EXPECT_TRUE(is_snapshot_of(view(reshard(bytes, {Shard(1)}), DType::int16), values_of(words)));
    EXPECT_TRUE(is_snapshot_of(view(reshard(words, {Partial()}), DType::uint8), values_of(bytes)));
  });
}

TEST(Views, TakeAnyStridesOfAReplicatedTensor) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({6}), mesh, {Replicate()});
    EXPECT_TRUE(has_value(as_strided(x, {2, 2}, {-1, 3}, 2), {2, 2}, {2, 5, 1, 4}));
    EXPECT_REFUSED(ValueError, "storage that has 6", as_strided(x, {3}, {3}));
  });
}

TEST(Views, OfAnyStridesReadAShardedTensorAndSumItsGradient) {
  const auto check = [](const Context& ctx, Random& random) {
    const Ints shape = random.values(random.between(1, 3), 1, 5);
    const RandomLayout layout(random, ctx.world_size(), shape,
                              random.one_in(5) ? std::optional(ReduceOp::sum) : std::nullopt);
    const std::int64_t first = random.between(0, shape[0] - 1);
    const Ints order = random.permutation(static_cast<int>(shape.size()));
    const Dims flipped = random.one_in(2) ? Dims{-1} : Dims{};
    const auto block_of = [&](const auto& base) {
      return flip(permute(base[Slice(first, {})], order), flipped);
    };
    const DistTensor x =
        block_of(tensor_with(ctx, layout, shape, iota(product(shape)), DType::int32));
    const DenseTensor lone = block_of(counting(shape, DType::int32));

    const Ints sizes = random.values(random.between(0, 3), random.one_in(9) ? 0 : 1, 4);
    Ints strides;
    std::int64_t room = x.numel() - 1;
    std::int64_t offset = product(shape) - x.numel();
    for (const std::int64_t size : sizes) {
      const std::int64_t steps = std::max<std::int64_t>(size - 1, 1);
      const std::int64_t stride = random.between(0, room / steps);
      room -= stride * steps;
      strides.push_back(random.one_in(3) ? -stride : stride);
      if (strides.back() < 0) offset += stride * steps;
    }
    offset += random.between(0, room);
    const DenseTensor wanted = as_strided(lone, sizes, strides, offset);
    EXPECT_TRUE(
        has_value(as_strided(x, sizes, strides, offset), sizes, to_vector<std::int64_t>(wanted)));

    const DenseTensor dout = counting(sizes, DType::int32);
    const DistTensor grad =
        as_strided_grad(x, distribute(dout, x.mesh(), Placements(x.mesh().ndim(), Replicate())),
                        sizes, strides, offset);
    EXPECT_TRUE(
        has_value(grad, {x.shape().begin(), x.shape().end()},
                  to_vector<std::int64_t>(as_strided_grad(lone, dout, sizes, strides, offset))));
  };
  for_each_seed(200, check);
}

TEST(Views, OfAnyStridesAreSnapshotsOfShardedStorage) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(counting({6}), mesh, {Shard(0)});
    const DistTensor windows = as_strided(x, {2, 2}, {-1, 3}, 2);
    EXPECT_TRUE(is_snapshot_of(windows, {2, 5, 1, 4}));
    EXPECT_REFUSED(ValueError, "reaches [0, 7)", as_strided(x, {3}, {3}));
    EXPECT_REFUSED(ValueError, "the base tensor", as_strided(x[Slice(2, {})], {2}, {-1}));
    EXPECT_REFUSED(ValueError, "one block", as_strided(x[Slice({}, {}, 2)], {2}, {1}));
    fill_(x, 0);
    EXPECT_THROW(gather(windows), ValueError);
  });
}

TEST(Views, WorkForEveryDtype) {
  on_mesh(
      {3},
      [](const ProcessMesh& mesh) {
        for (const DType dtype : kAllDTypes) {
          const DistTensor x = zeros({3, 4}, mesh, {Shard(1)}, dtype);
          diagonal(flip(x, {1})) = 1;
          EXPECT_EQ(values_of(unbind(x, 1)[2]), (Ints{0, 1, 0})) << to_string(dtype);
        }
      },
      on_test_device());
}

TEST(Rebalance, EvensOutALopsidedView) {
  on_mesh({3}, [](const ProcessMesh& mesh) {
    const DistTensor x = rebalance(distribute(counting({18}), mesh, {Shard(0)})[Slice(0, 6)]);
    EXPECT_EQ(x.local().shape(), Dims{2});
    EXPECT_TRUE(has_value(x, {6}, iota(6)));
  });
}

}  // namespace
}  // namespace stridemesh::test
