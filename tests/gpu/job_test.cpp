// NCCL between processes, in a program that uses MPI, CUDA and NCCL itself. It runs on GPUs and on
// the emulator, under `stridemesh launch` with at least two ranks.

#include <optional>
#include <stdexcept>
#include <string_view>
#include <thread>

#include <gmock/gmock.h>
#include <nccl.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/launch/mpi_init.h>
#include <stridemesh/stridemesh.h>

#include "gpu/gate.h"

namespace stridemesh::test {
namespace {

using namespace std::chrono_literals;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Only a test that fails waits this long.
constexpr auto kLongTimeout = 60s;
/// It must also cover NCCL's start on a busy machine.
constexpr auto kShortTimeout = 4s;

void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

auto throws_comm_error(const std::string& cause) {
  return ThrowsMessage<CommError>(HasSubstr(cause));
}

class NcclJob : public ::testing::Test {
 protected:
  /// Without fingerprints no rank waits for another on the host, so all waiting is NCCL's.
  void start(std::chrono::seconds timeout, bool fingerprints = false) {
    barrier();
    const ContextOptions options{.timeout = timeout, .fingerprints = fingerprints};
    use(init_from_mpi(MPI_COMM_WORLD, {DeviceChoice::cuda, CommChoice::nccl, options}));
  }

  void use(const Context& context) {
    rank = context.rank();
    ranks = context.world_size();
    gpu = context.device();
    cudaSetDevice(gpu.index);
    x = distribute(arange(24), ProcessMesh(context, {ranks}), {Shard(0)});
    EXPECT_EQ(gathered(), counting);  // NCCL connects at first use, and the host waits for that.
    barrier();
  }

  std::vector<int> gathered() const { return to_vector<int>(gather(*x)); }
  void expect_the_gpu_to_work() const {
    EXPECT_THAT(to_vector<int>(zeros({3}, DType::int32, gpu)), Each(0));
  }

  const std::vector<int> counting = to_vector<int>(arange(24));
  int rank = 0;
  int ranks = 0;
  Device gpu;
  std::optional<DistTensor> x;
};

TEST_F(NcclJob, TimesOutAndARankThatComesLaterTakesNoStaleBytes) {
  start(kShortTimeout);
  if (rank == 1) barrier();
  EXPECT_THAT([&] { gathered(); }, throws_comm_error("timed out after 4 s"));
  if (rank != 1) barrier();
  EXPECT_THAT([&] { gathered(); }, throws_comm_error("timed out after 4 s"));
  expect_the_gpu_to_work();
}

TEST_F(NcclJob, TheTimeoutAlsoEndsTheProgramsOwnWaitForTheStream) {
  start(kShortTimeout);
  if (rank != 1) {
    gather(*x);
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    EXPECT_THAT([&] { synchronize(gpu); }, throws_comm_error("timed out after 4 s"));
  }
  barrier();
  expect_the_gpu_to_work();
}

TEST_F(NcclJob, APeersFailureEndsTheWait) {
  start(kLongTimeout);
  if (rank == 1) {
    x->context().state().comm().abort("rank 1 has lost its data");
  } else {
    EXPECT_THAT([&] { gathered(); }, throws_comm_error("rank 1 has lost its data"));
  }
  barrier();
  expect_the_gpu_to_work();
}

TEST_F(NcclJob, APeersLaterFailureLeavesResultsGood) {
  start(kLongTimeout);
  const DenseTensor all = gather(*x);
  cudaStreamSynchronize(nullptr);
  barrier();
  if (rank == 1) x->context().state().comm().abort("rank 1 has lost its data");
  barrier();
  EXPECT_EQ(to_vector<int>(all), counting);
}

TEST_F(NcclJob, AnInterruptEndsTheWaitAndASlowStreamTakesNoStaleBytes) {
  start(kLongTimeout, /*fingerprints=*/true);
  std::optional<Gate> slow;
  if (rank != 0) slow.emplace(nullptr);
  const DenseTensor all = gather(*x);
  barrier();
  if (rank == 0) {
    detail::set_interrupt_check([] { throw std::logic_error("interrupt"); });
    EXPECT_THROW(to_vector<int>(all), std::logic_error);
    detail::set_interrupt_check(nullptr);
  }
  barrier();
  slow.reset();
  EXPECT_THAT([&] { to_vector<int>(all); }, throws_comm_error("rank 0 was interrupted"));
  expect_the_gpu_to_work();
}

TEST_F(NcclJob, ARankMayDropItsContextWhileTheOthersKeepTheirs) {
  start(kLongTimeout);
  const auto dropped = std::chrono::steady_clock::now();
  if (rank == 0) x.reset();
  barrier();
  EXPECT_LT(std::chrono::steady_clock::now() - dropped, kLongTimeout) << "it waited for the others";
}

TEST_F(NcclJob, TheProgramMayCaptureAGraphWhileWorkIsInFlight) {
  start(kLongTimeout);
  const detail::Handle own = detail::cuda_backend().create_stream(gpu.index);
  auto* const stream = static_cast<cudaStream_t>(own.get());
  Gate busy(nullptr);
  const DenseTensor all = gather(*x);
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  std::this_thread::sleep_for(100ms);  // For the watchdog to look at the work.
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphDestroy(graph);
  busy.open();
  EXPECT_EQ(to_vector<int>(all), counting);
}

TEST_F(NcclJob, SharesTheGpuWithTheProgramsOwnCommunicatorAndAbortsOnlyItsCopy) {
  start(kLongTimeout);  // It picks a GPU, and lets NCCL run on a shared one.
  ncclUniqueId id{};
  if (rank == 0) ncclGetUniqueId(&id);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  ncclComm_t own = nullptr;
  ASSERT_EQ(ncclCommInitRankConfig(&own, ranks, id, rank, &config), ncclSuccess);
  const auto count_ranks = [&] {
    const DenseTensor count = full({}, 1, DType::int32, gpu);
    EXPECT_EQ(
        ncclAllReduce(count.raw_data(), count.raw_data(), 1, ncclInt32, ncclSum, own, nullptr),
        ncclSuccess);
    EXPECT_EQ(item(count).to<int>(), ranks);
  };

  use(init_from_nccl(own, MPI_COMM_WORLD, {.timeout = kLongTimeout}));
  for (int i = 0; i < 20; ++i) {
    ReshardHandle handle = reshard_async(*x, {Replicate()});
    if (i % ranks == rank) std::this_thread::sleep_for(5ms);  // A thread of ours would overtake.
    count_ranks();
    EXPECT_EQ(to_vector<int>(handle.wait().local()), counting);
  }
  barrier();
  x->context().state().comm().abort("the test has ended");
  barrier();
  count_ranks();
  ncclCommDestroy(own);
}

}  // namespace
}  // namespace stridemesh::test

/// With --one-thread, MPI takes calls from the main thread alone, as after a plain MPI_Init.
int main(int argc, char** argv) {
  ::testing::InitGoogleMock(&argc, argv);
  const bool one_thread = argc > 1 && std::string_view(argv[1]) == "--one-thread";
  int level = 0;
  MPI_Init_thread(&argc, &argv, one_thread ? MPI_THREAD_FUNNELED : MPI_THREAD_MULTIPLE, &level);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
