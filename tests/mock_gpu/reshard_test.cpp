// Whole reshards on streams that lag far behind the host, where a missing ordering shows.

#include <random>
#include <thread>

#include <gtest/gtest.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dist/comm/host_staged.h>
#include <stridemesh/dist/comm/nccl_communicator.h>
#include <stridemesh/dist/comm/thread_communicator.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/stridemesh.h>

#include "mock_gpu/mock_gpu.h"

namespace stridemesh::test {
namespace {

void reshard_at_random(const Context& ctx) {
  const Device gpu = ctx.device();
  cudaSetDevice(gpu.index);
  const detail::Handle own_stream = detail::cuda_backend().create_stream(gpu.index);
  const std::array meshes{ProcessMesh(ctx, {2, 2}), ProcessMesh(ctx, {2, 2}, {}, {{3, 1, 0, 2}})};
  std::mt19937 random(1);
  std::mt19937 own_random(ctx.rank());
  const auto placements = [&] {
    const std::array<Placement, 4> choices{Shard(0), Shard(1), Replicate(), Partial()};
    return Placements{choices[random() % 4], choices[random() % 4]};
  };

  for (int i = 0; i < 60; ++i) {
    auto* stream = static_cast<cudaStream_t>(i % 2 == 0 ? own_stream.get() : nullptr);
    const StreamGuard guard(gpu, stream);
    const DType dtype = i % 3 == 0 ? DType::int16 : DType::float32;  // NCCL cannot sum int16.
    const DenseTensor whole = view(arange(std::int64_t{24} * 20, dtype), {24, 20});
    DistTensor x = distribute(whole, meshes[0], placements());
    for (int step = 0; step < 4; ++step) {
      mock::enqueue(stream, [lag = std::chrono::microseconds(own_random() % 2000)] {
        std::this_thread::sleep_for(lag);
      });
      x = clone(x);
      const ProcessMesh& mesh = meshes[random() % 4 == 0 ? 1 : 0];
      const Placements to = placements();
      x = random() % 2 == 0 ? reshard(x, to, mesh) : reshard_async(x, to, mesh).wait();
    }
    EXPECT_EQ(to_vector<int>(gather(x)), to_vector<int>(whole)) << "case " << i;
  }
  EXPECT_GT(ctx.stats().bytes_sent, 0);
}

void reshard_over(bool nccl, std::int64_t staging_bytes) {
  const ContextOptions options{detail::Seconds(60), staging_bytes};
  const detail::ThreadGroup group(std::vector<std::string>(4), options.timeout);
  const auto run_rank = [&](int rank) {
    const Device gpu = Device::cuda(rank);
    auto host = group.communicator(rank);
    auto comm = nccl ? detail::make_nccl_communicator(std::move(host), gpu, options.timeout, false)
                     : detail::with_host_staging(std::move(host));
    EXPECT_NO_THROW(reshard_at_random(detail::make_context(std::move(comm), gpu, options)));
    group.finish(rank);
  };
  std::array<std::jthread, 4> threads;
  for (int rank = 0; rank < 4; ++rank) threads[rank] = std::jthread(run_rank, rank);
}

TEST(ReshardOnStreams, OverNccl) { reshard_over(true, 1 << 20); }
TEST(ReshardOnStreams, OverNcclInManyRounds) { reshard_over(true, 1500); }
TEST(ReshardOnStreams, ThroughTheHostInManyRounds) { reshard_over(false, 1500); }

}  // namespace
}  // namespace stridemesh::test
