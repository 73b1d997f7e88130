#include <cstdlib>
#include <latch>

#include <gmock/gmock.h>
#include <nccl.h>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/exchange_collectives.h>
#include <stridemesh/dist/transport/nccl_communicator.h>
#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/launch/startup.h>
#include <stridemesh/stridemesh.h>

#include "dist/comm/device_checks.h"
#include "emulator/emulator.h"
#include "gpu/gate.h"
#include "support/test_device.h"

namespace stridemesh::test {
namespace {

using detail::Collective;
using detail::Communicator;
using detail::Seconds;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Seconds kPatient{60};

/// Communicators are freed in the background. The limit only keeps a failure from hanging.
int communicators_left_over(int expected) {
  const auto deadline = detail::deadline_after(kPatient);
  while (emulator::communicators_alive() > expected &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return emulator::communicators_alive() - expected;
}

/// Each rank is a thread with a GPU of its own.
void on_nccl(int ranks, const std::function<void(Communicator&, Device)>& body) {
  const detail::ThreadGroup group(std::vector<std::string>(ranks), kPatient);
  std::vector<std::thread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const Device gpu = Device::cuda(rank);
      EXPECT_NO_THROW(body(
          *detail::make_nccl_communicator(group.communicator(rank), gpu, kPatient, false), gpu));
      group.finish(rank);
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(communicators_left_over(0), 0);
}

std::unique_ptr<detail::Request> start_receive(Communicator& comm, const DenseTensor& x, int peer) {
  const detail::Receive receive{peer, x.raw_data(), static_cast<std::size_t>(x.nbytes())};
  return comm.start_exchange("probe", x.device(), {}, {&receive, 1});
}

std::unique_ptr<detail::Request> start_send(Communicator& comm, const DenseTensor& x, int peer) {
  const detail::Send send{peer, x.raw_data(), static_cast<std::size_t>(x.nbytes())};
  return comm.start_exchange("probe", x.device(), {&send, 1}, {});
}

TEST(Nccl, ExchangesDeviceAndHostBuffers) {
  for (int ranks = 1; ranks <= emulator::kDevices; ++ranks) {
    on_nccl(ranks, [](Communicator& comm, Device gpu) {
      check_exchanges(comm, gpu);
      check_exchanges(comm, Device::cpu());
    });
  }
}

TEST(Nccl, RunsEveryCollectiveThatItOffersOnGroupsThatItMakesOnce) {
  const int before = emulator::communicators_created();
  on_nccl(4, [](Communicator& comm, Device gpu) {
    check_collectives(comm, gpu, {0, 1, 2, 3});
    if (comm.rank() != 2) check_collectives(comm, gpu, {3, 0, 1});
  });
  // The world, and the three in their own order and sorted.
  EXPECT_EQ(emulator::communicators_created() - before, 4 + 3 + 3);
}

TEST(Nccl, RunsCollectivesAsExchangesWithLittleScratchMemory) {
  struct Exchanging final : Communicator {
    explicit Exchanging(Communicator& comm) : Communicator(comm.endpoint()), nccl(comm) {}
    std::unique_ptr<detail::Request> start_exchange(
        std::string_view op, Device device, std::span<const detail::Send> sends,
        std::span<const detail::Receive> receives) override {
      return nccl.start_exchange(op, device, sends, receives);
    }
    bool offers(Collective /*kind*/, DeviceType /*device*/, DType dtype,
                ReduceOp /*reduce*/) const override {
      return dtype == DType::int32;
    }
    void run_collective(std::string_view op, const detail::CollectiveCall& call) override {
      detail::run_as_exchanges(*this, op, call, /*scratch_bytes=*/11 * 3 * 4);
    }

    Communicator& nccl;
  };
  on_nccl(4, [](Communicator& comm, Device gpu) {
    Exchanging exchanging(comm);
    if (comm.rank() == 2) return;
    EXPECT_EQ(check_collectives(exchanging, gpu, {3, 0, 1}), 10);
  });
}

TEST(Nccl, OffersOnlyTheReductionsThatItGetsRight) {
  on_nccl(1, [](Communicator& comm, Device gpu) {
    std::string offered;
    for (const DType dtype : kAllDTypes) {
      std::vector<ReduceOp> ops;
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::prod, ReduceOp::max, ReduceOp::min}) {
        const bool reduces = comm.offers(Collective::all_reduce, gpu.type, dtype, op);
        if (reduces) ops.push_back(op);
        EXPECT_EQ(comm.offers(Collective::reduce_scatter, gpu.type, dtype, op), reduces);
        EXPECT_TRUE(comm.offers(Collective::all_gather, gpu.type, dtype, op));
        EXPECT_TRUE(comm.offers(Collective::broadcast, gpu.type, dtype, op));
        EXPECT_FALSE(comm.offers(Collective::all_gather, DeviceType::cpu, dtype, op));
      }
      if (ops.empty()) continue;
      offered += detail::concat(dtype, ":", ops.size() == 4 ? "all" : detail::join(ops, ","), " ");
    }
    EXPECT_EQ(offered,
              "uint8:all uint32:all uint64:all int8:all int32:all int64:all float32:sum,prod "
              "float64:sum,prod complex64:sum complex128:sum ");
  });
}

TEST(Nccl, OrdersStreamsAndNeverBlocksTheHost) {
  on_nccl(2, [](Communicator& comm, Device gpu) {
    cudaSetDevice(gpu.index);
    const DenseTensor x = zeros({1000}, DType::int32, gpu);
    if (comm.rank() == 0) {
      const Gate packing(nullptr);
      fill_(x, 7);
      start_send(comm, x, 1)->wait();
      fill_(x, 8);
      detail::agree(comm, "queued", [] {});
    } else {
      const auto request = start_receive(comm, x, 0);
      EXPECT_EQ(item(full({}, 1, DType::int32, gpu)).to<int>(), 1) << "other work goes on";
      request->wait();
      const DenseTensor unpacked = clone(x);
      detail::agree(comm, "queued", [] {});
      EXPECT_THAT(to_vector<int>(unpacked), Each(7));
    }
  });
}

TEST(Nccl, KeepsTheBufferOfAnAbandonedExchange) {
  on_nccl(2, [](Communicator& comm, Device gpu) {
    DenseTensor x = zeros({1000}, DType::int32, gpu);
    if (comm.rank() == 0) {
      const void* block = x.raw_data();
      start_receive(comm, x, 1);
      x = {};
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      EXPECT_TRUE(emulator::is_allocated(block));
    }
    detail::agree(comm, "abandoned", [] {});
    if (comm.rank() == 1) start_send(comm, x, 0)->wait();
  });
}

TEST(Nccl, TurnsANetworkErrorIntoCommErrorOnEveryRank) {
  std::latch started(2);
  on_nccl(2, [&](Communicator& comm, Device gpu) {
    const DenseTensor x = zeros({10}, DType::int32, gpu);
    start_receive(comm, x, 1 - comm.rank())->wait();
    started.arrive_and_wait();
    emulator::break_network();
    EXPECT_THAT([&] { synchronize(gpu); },
                ThrowsMessage<CommError>(HasSubstr("remote error: connection closed")));
  });
}

/// Two ranks of a program that has an NCCL communicator, on GPUs 1 and 2.
void on_host_program(const std::function<void(std::unique_ptr<Communicator>, ncclComm_t)>& body,
                     bool reversed = false) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  const detail::ThreadGroup group({"host", "host"}, kPatient);
  run_threads(2, [&](const Context& outer) {
    const int rank = outer.rank();
    cudaSetDevice(1 + rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t own = nullptr;
    ncclCommInitRankConfig(&own, 2, id, reversed ? 1 - rank : rank, &config);
    body(group.communicator(rank), own);
    outer.barrier();
    EXPECT_EQ(communicators_left_over(2), 0) << "the program's own, and no other";
    outer.barrier();
    ncclCommDestroy(own);
  });
}

TEST(Nccl, BorrowsAProgramsCommunicatorAndChecksFingerprintsWithNoSync) {
  on_host_program([](std::unique_ptr<Communicator> host, ncclComm_t own) {
    const Context ctx = detail::start_on_nccl(std::move(host), own, {});
    EXPECT_EQ(ctx.comm_name(), "nccl");
    EXPECT_EQ(ctx.device(), Device::cuda(1 + ctx.rank()));
    const DistTensor x = distribute(arange(4), ProcessMesh(ctx, {2}), {Shard(0)});
    DenseTensor gathered;
    {
      const Gate busy(nullptr);
      gathered = gather(x);
      EXPECT_THAT([&] { gather(ctx.rank() == 0 ? x : flip(x, {0})); },
                  ThrowsMessage<CommError>(HasSubstr("not running the same op")));
    }
    EXPECT_THAT(to_vector<int>(gathered), ::testing::ElementsAre(0, 1, 2, 3));
  });
}

TEST(Nccl, AbortsOnlyItsOwnCommunicatorsWhenARankIsLate) {
  std::latch timed_out(1);
  on_host_program([&](std::unique_ptr<Communicator> host, ncclComm_t own) {
    const Context ctx = detail::start_on_nccl(std::move(host), own, {.timeout = Seconds(5)});
    const DistTensor x = zeros({4}, ProcessMesh(ctx, {2}), {Shard(0)});
    if (ctx.rank() == 1) timed_out.wait();
    EXPECT_THAT([&] { gather(x); }, ThrowsMessage<CommError>(HasSubstr("of waiting for rank 1")));
    if (ctx.rank() == 0) timed_out.count_down();
    EXPECT_THAT(to_vector<int>(x.local()), Each(0)) << "the GPU still works";
  });
}

TEST(Nccl, RefusesAProgramsCommunicatorWithOtherRanks) {
  const auto start = [](std::unique_ptr<Communicator> host, ncclComm_t own) {
    EXPECT_THAT([&] { detail::start_on_nccl(std::move(host), own, {}); },
                ThrowsMessage<ValueError>(HasSubstr("rank 0 of 2 is rank 1 of 2 in the NCCL")));
  };
  on_host_program(start, /*reversed=*/true);
}

TEST(Nccl, LetsAnInterruptEndTheWaitForAPeerThatNeverJoins) {
  const detail::ThreadGroup group({"host", "host"}, kPatient);
  std::thread peer([&] {  // It takes part in the start on the host, and no further.
    const auto host = group.communicator(1);
    detail::agree(*host, "init", [] {});
    detail::agree(*host, "init", [] {});
    detail::broadcast_bytes(*host, "init", 0, "");
    detail::set_interrupt_check([] { throw std::logic_error("interrupt"); });
  });
  EXPECT_THROW(
      detail::make_nccl_communicator(group.communicator(0), Device::cuda(), kPatient, false),
      std::logic_error);
  peer.join();
  detail::set_interrupt_check(nullptr);
  EXPECT_NO_THROW(synchronize(Device::cuda())) << "no queued work was lost";
  EXPECT_EQ(communicators_left_over(0), 0);
}

TEST(Nccl, CarriesAnotherTypeOfDeviceThroughTheHost) {
  on_nccl(2, [](Communicator& comm, Device /*gpu*/) { check_exchanges(comm, test_device()); });
}

TEST(Nccl, RefusesATensorOnAnotherGpu) {
  on_nccl(1, [](Communicator& comm, Device /*gpu*/) {
    EXPECT_THAT([&] { comm.start_exchange("probe", Device::cuda(1), {}, {}); },
                ThrowsMessage<DeviceError>(HasSubstr("on cuda:0, but the tensor is on cuda:1")));
  });
}

TEST(Nccl, PosesAsAHostOfItsOwnOnlyOnASharedGpu) {
  unsetenv("NCCL_HOSTID");
  for (const bool shared : {false, true}) {
    const detail::ThreadGroup group({"host"}, kPatient);
    detail::make_nccl_communicator(group.communicator(0), Device::cuda(), kPatient, shared);
    EXPECT_EQ(std::getenv("NCCL_HOSTID") != nullptr, shared);
  }
  EXPECT_EQ(communicators_left_over(0), 0);
}

}  // namespace
}  // namespace stridemesh::test
