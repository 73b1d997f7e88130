#include <atomic>
#include <filesystem>
#include <thread>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/transport/nccl_communicator.h>

#include "jobs.h"

namespace stridemesh::test {
namespace {

TEST_F(WeightSync, CarriesAnyLayoutIntoAnyOther) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Ints shape = random_shape(random);
    const Ints values = random.values(product(shape), -40, 40);
    const auto maybe_partial = [&] {
      return random.one_in(3) ? std::optional(ReduceOp::sum) : std::nullopt;
    };
    const RandomLayout from(random, 3, shape, maybe_partial());
    const RandomLayout to(random, 2, shape, maybe_partial());
    const PublisherOptions options{.ticket = ticket_,
                                   .address = "lo",
                                   .live = seed % 2 == 0,
                                   .checksums = seed % 3 == 0,
                                   .deltas = seed % 5 == 0,
                                   .cuda_ipc = seed % 4 == 2};
    const auto trainer = job(
        3,
        [&](const Context& ctx) {
          Publisher out(ctx, Weights{{"x", tensor_with(ctx, from, shape, values, DType::float32)}},
                        options);
          EXPECT_EQ(out.wait_for_engines(1), 1);
          EXPECT_EQ(out.publish(7), 0);
          EXPECT_EQ(out.wait_for_pulls(), 0);
        },
        seed % 4 == 1 ? ThreadOptions{.hosts = {"ash", "elm", "oak"}} : ThreadOptions{});
    job(2, [&](const Context& ctx) {
      const DistTensor x = empty(shape, mesh_of(ctx, to), to.placements, DType::float64);
      const DenseTensor all = empty(shape, DType::bfloat16, ctx.device());
      TransferSide targets(Weights{{"x", x}});
      targets.add({all, "x", shape, Ints(shape.size())});
      EXPECT_EQ(Subscriber(ctx, ticket_, targets).pull(), 7);
      EXPECT_TRUE(has_value(x, shape, values));
      EXPECT_EQ(to_vector<std::int64_t>(all), values);
    }).get();
  }
}

TEST_F(WeightSync, ListsPipelineStagesAndStoresTiedWeightsOnce) {
  const auto trainer = job(2, [&](const Context& ctx) {
    const ProcessMesh stage(ctx, {1}, {}, std::vector{ctx.rank()});
    const DistTensor own = distribute(counting({8, 32}) + ctx.rank(), stage, {Replicate()});
    Publisher out(ctx,
                  ctx.rank() == 0 ? Weights{{"embed", own}, {"head", own}} : Weights{{"last", own}},
                  {.ticket = ticket_});
    out.publish();
    EXPECT_EQ(out.snapshot_bytes(), 8 * 32 * 8);
    out.wait_for_engines(1);
    out.wait_for_pulls();
  });
  job(1, [&](const Context& ctx) {
    std::map<std::string, DenseTensor> own;
    Subscriber in(ctx, ticket_, [&](const Listing& listing) {
      TransferSide side;
      for (const auto& [name, tensor] : listing) {
        own[name] = empty(tensor.shape, tensor.dtype, ctx.device());
        side.add({own[name], name, tensor.shape, {0, 0}});
      }
      return side;
    });
    EXPECT_EQ(in.pull(), 0);
    ASSERT_EQ(own.size(), 3);
    EXPECT_EQ(to_vector<std::int64_t>(own["embed"]), iota(256));
    EXPECT_EQ(to_vector<std::int64_t>(own["head"]), iota(256));
    EXPECT_EQ(to_vector<std::int64_t>(own["last"] - 1), iota(256));
    EXPECT_EQ(in.bytes_received(), 2 * 256 * 8);
  }).get();
}

TEST_F(WeightSync, SendsTheQuantizedSnapshot) {
  const DenseTensor weight = counting({10, 6}, DType::float32) * 0.37 - 9;
  const QuantizeRules rules{{"w", BlockFP8(4)}};
  const auto trainer = job(2, [&](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2});
    Publisher out(ctx,
                  Weights{{"w", distribute(weight, mesh, {Shard(0)})},
                          {"kept", distribute(weight, mesh, {Shard(1)})}},
                  {.ticket = ticket_, .quantize = rules});
    out.publish();
    out.wait_for_engines(1);
    out.wait_for_pulls();
  });
  job(1, [&](const Context& ctx) {
    const auto expected = quantize({{"w", weight}, {"kept", weight}}, rules);
    std::vector<Block> blocks;
    blocks.reserve(expected.size());
    for (const auto& [name, x] : expected) {
      blocks.push_back({empty(x.shape(), x.dtype(), ctx.device()), name, x.shape(), {0, 0}});
    }
    Subscriber in(ctx, ticket_, TransferSide(blocks));
    in.pull();
    EXPECT_EQ(in.published().at("w").dtype, DType::float8_e4m3fn);
    EXPECT_EQ(in.bytes_received(), 60 + 3 * 2 * 4 + 60 * 4);
    for (const Block& block : blocks) {
      EXPECT_EQ(to_vector<double>(block.local), to_vector<double>(expected.at(block.name)));
    }
  }).get();
}

TEST_F(WeightSync, CopiesOnlyTheQuantizedOnesOfLiveWeightsAndOnlyWhileItPublishes) {
  const auto weight_of = [](int version) {
    return counting({10, 6}, DType::float32) * 0.37 - 9 * version;
  };
  const QuantizeRules rules{{"w", BlockFP8(4)}};
  const auto trainer = job(2, [&](const Context& ctx) {
    const ProcessMesh mesh(ctx, {2});
    const Weights weights{{"w", distribute(weight_of(0), mesh, {Shard(0)})},
                          {"kept", distribute(weight_of(0), mesh, {Shard(1)})}};
    Publisher out(ctx, weights, {.ticket = ticket_, .live = true, .quantize = rules});
    out.wait_for_engines(1);
    for (int version = 1; version <= 3; ++version) {
      for (const auto& [name, x] : weights) {
        copy_(x, distribute(weight_of(version), mesh, {Shard(0)}));
      }
      EXPECT_EQ(out.publish(version), 0);
      EXPECT_EQ(out.snapshot_bytes(), 0);
    }
  });
  job(1, [&](const Context& ctx) {
    const auto expected = [&](int version) {
      return quantize({{"w", weight_of(version)}, {"kept", weight_of(version)}}, rules);
    };
    std::vector<Block> blocks;
    for (const auto& [name, x] : expected(0)) {
      blocks.push_back({empty(x.shape(), x.dtype(), ctx.device()), name, x.shape(), {0, 0}});
    }
    Subscriber in(ctx, ticket_, TransferSide(blocks));
    EXPECT_EQ(in.bytes_received(), 60 + 3 * 2 * 4 + 60 * 4);
    for (int version = 1; version <= 3; ++version) {
      EXPECT_EQ(in.pull(version), version);
      for (const Block& block : blocks) {
        EXPECT_EQ(to_vector<double>(block.local),
                  to_vector<double>(expected(version).at(block.name)));
      }
    }
  }).get();
}

TEST_F(WeightSync, NeverMixesVersionsWhileTheTrainerRunsOn) {
  const Dims shape{64, 64};
  for (const int snapshots : {1, 2}) {
    std::atomic<int> finished = 0;
    const auto trainer = job(2, [&](const Context& ctx) {
      const Model model(ctx, shape);
      Publisher out(ctx, model.weights,
                    {.ticket = ticket_, .snapshots = snapshots, .checksums = true});
      for (std::int64_t version = 0; total(ctx, finished) < 2 * 6; ++version) {
        model.train(version);
        out.publish(version);
        fill_(model.weights.at("w"), -5);
        EXPECT_LE(out.snapshot_bytes(), snapshots * 32 * 64 * 8);
        if (snapshots == 1 && version % 4 == 0) out.wait_for_pulls(Seconds(0.05));
      }
    });
    const auto engine = [&](const Context& ctx) {
      const std::shared_ptr<void> count(nullptr, [&](void*) { ++finished; });
      const Columns columns(ctx, shape);
      Subscriber in(ctx, ticket_, columns.side());
      for (std::int64_t pulls = 0, version = -1; pulls < 12; ++pulls) {
        const std::int64_t least = version + 1;
        version = in.pull(least);
        EXPECT_GE(version, least);
        EXPECT_TRUE(columns.holds(version));
      }
    };
    const std::array engines{job(2, engine), job(2, engine, far_away()), job(2, engine)};
  }
}

TEST_F(WeightSync, RetriesAPullWhoseSnapshotIsTakenAway) {
  Signal has_lease(0);
  Signal is_overwritten(0);
  const auto trainer = job(2, [&](const Context& ctx) {
    const Model model(ctx);
    Publisher out(ctx, model.weights, {.ticket = ticket_, .snapshots = 1});
    model.train(1);
    out.publish(1);
    if (ctx.rank() == 0) await(has_lease);
    model.train(2);
    out.publish(2);
    if (ctx.rank() == 0) is_overwritten.release();
    out.wait_for_pulls();
  });
  job(1, [&](const Context& ctx) {
    const Columns columns(ctx);
    int checks = 0;
    const auto dawdle = [&] {
      if (++checks != 2) return;  // The first is before it asks.
      has_lease.release();
      await(is_overwritten);
    };
    EXPECT_EQ(Subscriber(ctx, ticket_, columns.side()).pull(1, Seconds(5), dawdle), 2);
    EXPECT_EQ(checks, 3);
    EXPECT_TRUE(columns.holds(2));
  }).get();
}

TEST_F(WeightSync, AHangingEngineHoldsUpNobodyAndKeepsItsSnapshot) {
  Signal hangs(0);
  Signal wakes(0);
  const auto trainer = job(2, [&](const Context& ctx) {
    const Model model(ctx);
    Publisher out(ctx, model.weights, {.ticket = ticket_});
    for (const int version : {1, 2, 3, 4}) {
      model.train(version);
      out.publish(version);
      if (version == 1 && ctx.rank() == 0) await(hangs);
    }
    out.wait_for_pulls();
  });
  const auto slow = job(1, [&](const Context& ctx) {
    const Columns columns(ctx);
    int checks = 0;
    const auto hang = [&] {
      if (++checks != 2) return;
      hangs.release();
      await(wakes);
    };
    EXPECT_EQ(Subscriber(ctx, ticket_, columns.side()).pull(1, {}, hang), 1);
    EXPECT_TRUE(columns.holds(1));
  });
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    EXPECT_EQ(Subscriber(ctx, ticket_, columns.side()).pull(4), 4);
    EXPECT_TRUE(columns.holds(4));
  }).get();
  wakes.release();
}

TEST_F(WeightSync, ALatePullOfLiveWeightsFailsAndTheNextOneWorks) {
  Signal is_past_deadline(0);
  Signal has_failed(0);
  const auto trainer = job(2, [&](const Context& ctx) {
    const Model model(ctx);
    Publisher out(ctx, model.weights, {.ticket = ticket_, .live = true, .deadline = Seconds(0.4)});
    out.wait_for_engines(1);
    model.train(1);
    EXPECT_EQ(out.publish(1), 1);
    EXPECT_EQ(out.snapshot_bytes(), 0);
    if (ctx.rank() == 0) is_past_deadline.release();
    if (ctx.rank() == 0) await(has_failed);
    ctx.barrier();
    model.train(2);
    EXPECT_EQ(out.publish(2), 0);
  });
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    Subscriber in(ctx, ticket_, columns.side());
    int checks = 0;
    const auto dawdle = [&] {
      if (++checks == 2 && ctx.rank() == 1) await(is_past_deadline);
    };
    EXPECT_REFUSED(PullError, "the weights are not whole", in.pull(1, {}, dawdle));
    EXPECT_FALSE(in.is_whole());
    EXPECT_EQ(in.version(), std::nullopt);
    EXPECT_REFUSED(PullError, "no longer serves version 1", in.pull(1, Seconds(0)));
    if (ctx.rank() == 0) has_failed.release();
    EXPECT_EQ(in.pull(), 2);
    EXPECT_TRUE(in.is_whole() && columns.holds(2));
  }).get();
}

TEST_F(WeightSync, OutlivesATrainerWhoseSuccessorGoesBack) {
  const auto train = [&](int ranks, int version) {
    return job(ranks, [&, version](const Context& ctx) {
      const Model model(ctx);
      Publisher out(ctx, model.weights, {.ticket = ticket_});
      model.train(version);
      out.publish(version);
      out.wait_for_engines(1);
      out.wait_for_pulls();
    });
  };
  std::future<void> trainer = train(2, 9);
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    Subscriber in(ctx, ticket_, columns.side());
    EXPECT_EQ(in.pull(), 9);
    if (ctx.rank() == 0) trainer.get();
    EXPECT_REFUSED(PullError, "the weights are whole, at version 9", in.pull({}, Seconds(0.1)));
    EXPECT_TRUE(in.is_whole() && columns.holds(9));
    if (ctx.rank() == 0) trainer = train(3, 4);
    EXPECT_REFUSED(PullError, "the trainer is at version 4", in.pull(10, Seconds(0.6)));
    EXPECT_EQ(in.pull(), 4);
    EXPECT_TRUE(columns.holds(4));
  }).get();
}

TEST_F(WeightSync, PlansAgainOnlyForWhatHasChanged) {
  for (const bool live : {false, true}) {
    const auto trainer = job(2, [&](const Context& ctx) {
      Publisher out(ctx, Model(ctx).weights, {.ticket = ticket_, .live = live});
      out.wait_for_engines(1);
      for (const int version : {1, 2, 3, 4}) {
        Model model(ctx, {version < 4 ? 12 : 6, 10});
        model.train(version);
        DistTensor& w = model.weights.at("w");
        if (version == 3) w = reshard(w, {Shard(1)});
        out.set_sources(model.weights);
        out.publish(version);
        out.wait_for_pulls();
      }
    });
    job(2, [&](const Context& ctx) {
      std::vector<Columns> chosen;
      Subscriber in(ctx, ticket_, [&](const Listing& listing) {
        return chosen.emplace_back(ctx, listing.at("w").shape).side();
      });
      for (const int version : {1, 2, 3, 4}) {
        EXPECT_EQ(in.pull(version), version);
        EXPECT_EQ(chosen.size(), version < 4 ? 1 : 2);
        EXPECT_TRUE(chosen.back().holds(version));
      }
    }).get();
  }
}

TEST_F(WeightSync, CopiesAVersionOnceUnlessTheTargetsAreNew) {
  Signal is_done(0);
  const auto trainer = job(1, [&](const Context& ctx) {
    const Model model(ctx);
    model.train(3);
    Publisher out(ctx, model.weights, {.ticket = ticket_});
    out.publish(3);
    await(is_done);
  });
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    Subscriber in(ctx, ticket_, columns.side());
    in.pull();
    fill_(columns.local, 0);
    EXPECT_EQ(in.pull(), 3);
    EXPECT_FALSE(columns.holds(3));
    if (ctx.rank() == 1) in.set_targets(columns.side());
    EXPECT_EQ(in.pull(), 3);
    EXPECT_TRUE(columns.holds(3));
  }).get();
  is_done.release();
}

TEST_F(WeightSync, SendsOnlyWhatHasChangedWhateverTheEngineDidMeanwhile) {
  const Dims shape{300, 256};
  const auto trainer = job(2, [&](const Context& ctx) {
    const Model model(ctx, shape);
    Publisher out(ctx, model.weights, {.ticket = ticket_, .checksums = true, .deltas = true});
    out.wait_for_engines(1);
    model.train(0);
    for (const int version : {0, 1}) {
      if (version == 1) fill_(model.weights.at("w")[{Slice(), 7}], -3);
      out.publish(version);
      out.wait_for_pulls();
    }
  });
  job(
      1,
      [&](const Context& ctx) {
        const Columns columns(ctx, shape);
        Subscriber in(ctx, ticket_, columns.side());
        in.pull(0);
        EXPECT_GE(in.socket_bytes(), columns.local.nbytes());
        fill_(columns.local, 0);
        in.pull(1);
        EXPECT_LT(in.socket_bytes(), columns.local.nbytes() / 40);
        const DenseTensor expected = Model::values(shape, 0);
        fill_(expected[{Slice(), 7}], -3);
        EXPECT_EQ(to_vector<std::int64_t>(columns.local), to_vector<std::int64_t>(expected));
      },
      far_away())
      .get();
}

TEST_F(WeightSync, MovesBetweenGpusWithoutTheHostWhereItMay) {
  if (device_.type != DeviceType::cuda || device_count(DeviceType::cuda) < 2) {
    GTEST_SKIP() << "it needs two GPUs";
  }
  struct Case {
    PublisherOptions options;
    Device engine;
    bool passes_the_host;
  };
  const Dims shape{64, 64};
  const Device first = Device::cuda(0);
  const Device second = Device::cuda(1);
  for (const Case& one : {Case{{.live = true}, second, !detail::has_nccl()},
                          Case{{.nccl = true}, second, !detail::has_nccl()}, Case{{}, second, true},
                          Case{{.live = true}, first, true},
                          Case{{.live = true, .cuda_ipc = true}, Device::cpu(), true}}) {
    PublisherOptions options = one.options;
    options.ticket = ticket_;
    const auto trainer = job(1, [&](const Context& ctx) {
      const Model model(ctx, shape);
      Publisher out(ctx, model.weights, options);
      out.wait_for_engines(1);
      for (const int version : {1, 2}) {
        model.train(version);
        out.publish(version);
        out.wait_for_pulls();
      }
    });
    ThreadOptions place = far_away();
    place.device = one.engine;
    run_threads(
        1,
        [&](const Context& ctx) {
          const Columns columns(ctx, shape);
          Subscriber in(ctx, ticket_, columns.side());
          for (const int version : {1, 2}) {
            EXPECT_EQ(in.pull(version), version);
            EXPECT_TRUE(columns.holds(version));
            EXPECT_EQ(in.socket_bytes() >= columns.local.nbytes(), one.passes_the_host);
          }
        },
        place);
  }
}

TEST_F(WeightSync, RefusesOnEveryRankAndCarriesOn) {
  Signal is_done(0);
  const auto trainer = job(2, [&](const Context& ctx) {
    const Model model(ctx);
    model.train(5);
    EXPECT_REFUSED(ValueError, "snapshots must be 1",
                   Publisher(ctx, {}, {.snapshots = ctx.rank()}));
    EXPECT_REFUSED(ValueError, "the same options", Publisher(ctx, {}, {.live = ctx.rank() == 1}));
    EXPECT_REFUSED(ValueError, "name one interface", Publisher(ctx, {}, {.address = "0.0.0.0"}));
    EXPECT_REFUSED(ValueError, "a ticket reads", Publisher(ctx, {}, {.ticket = "stridemesh://x"}));
    Publisher out(ctx, model.weights, {.ticket = ticket_});
    out.publish(5);
    EXPECT_REFUSED(ValueError, "above the last, 5, but it is 5", out.publish(5));
    EXPECT_REFUSED(ValueError, "but rank 1 version 7", out.publish(6 + ctx.rank()));
    out.set_sources({Block{empty({1}), "w", {2 + ctx.rank()}, {0}}});
    EXPECT_REFUSED(ValueError, "but (3,) in the source of rank 1", out.publish(6));
    if (ctx.rank() == 0) await(is_done);
    ctx.barrier();
    out.close();
    EXPECT_REFUSED(ValueError, "closed", out.publish(8));
    EXPECT_FALSE(std::filesystem::exists(ticket_));
  });
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    const TransferSide other{Block{columns.local, "v", {12, 10}, {0, 0}}};
    EXPECT_REFUSED(ValueError, "has shape (12, 10) in the source of rank 0, but (12, 8)",
                   Subscriber(ctx, ticket_, Columns(ctx, {12, 8}).side()));
    EXPECT_REFUSED(ValueError, "no rank has a source for v", Subscriber(ctx, ticket_, other));
    EXPECT_EQ(Subscriber(ctx, ticket_, other, {.strict = false}).unwritten().at("v"), 120);
    EXPECT_REFUSED(PullError, "there is no ticket",
                   Subscriber(ctx, ticket_ + "x", other, {.timeout = Seconds(0.01)}));
    Subscriber in(ctx, ticket_, columns.side());
    EXPECT_REFUSED(ValueError, "but rank 1 version 1", in.pull(ctx.rank()));
    EXPECT_REFUSED(ValueError, "timeout must be", in.pull({}, Seconds(-ctx.rank())));
    EXPECT_REFUSED(TypeError, "freed", in.pull({}, {}, [&] {
      if (ctx.rank() == 1) throw TypeError("freed");
    }));
    EXPECT_TRUE(in.is_whole());
    EXPECT_EQ(in.pull(), 5);
    EXPECT_TRUE(columns.holds(5));
  }).get();
  is_done.release();
  job(2,
      [&](const Context& ctx) { EXPECT_REFUSED(ValueError, "several hosts", Publisher(ctx, {})); },
      {.hosts = {"ash", "elm"}})
      .get();
}

thread_local int polls_until_interrupt = 0;

TEST_F(WeightSync, AnInterruptOfOneRankEndsThePullOnAll) {
  struct Interrupt {};
  const auto before = detail::set_interrupt_check([] {
    if (polls_until_interrupt > 0 && --polls_until_interrupt == 0) throw Interrupt();
  });
  Signal has_ended(0);
  const auto trainer = job(1, [&](const Context& ctx) {
    const Model model(ctx);
    Publisher out(ctx, model.weights, {.ticket = ticket_});
    await(has_ended);
    model.train(1);
    out.publish(1);
    await(has_ended);
  });
  job(2, [&](const Context& ctx) {
    const Columns columns(ctx);
    Subscriber in(ctx, ticket_, columns.side());
    ctx.barrier();
    if (ctx.rank() == 0) {
      EXPECT_THROW(in.pull(), Error);
      has_ended.release();
    } else {
      std::this_thread::sleep_for(Seconds(0.05));  // So it does not wait for rank 0.
      polls_until_interrupt = 10;
      EXPECT_THROW(in.pull(), Interrupt);
    }
    EXPECT_EQ(in.pull(), 1);
    EXPECT_TRUE(columns.holds(1));
  }).get();
  has_ended.release();
  detail::set_interrupt_check(before);
}

}  // namespace
}  // namespace stridemesh::test
