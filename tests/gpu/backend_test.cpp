#include <atomic>
#include <thread>

#include <gmock/gmock.h>

#include <stridemesh/dense/allocator.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/transform/creation.h>

#include "emulator/emulator.h"
#include "gpu/gate.h"

namespace stridemesh::test {
namespace {

using detail::cuda_backend;
using detail::Handle;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr Device kGpu = Device::cuda();

/// Gives streams that are not held up the time to do all that they can.
void let_streams_run() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

void expect_freed_only_after(Gate& gate, const void* block) {
  let_streams_run();
  EXPECT_TRUE(emulator::is_allocated(block));
  gate.open();
  release_cached_memory(kGpu);
  EXPECT_FALSE(emulator::is_allocated(block));
}

TEST(CudaBackend, LeavesTheCallersDeviceCurrent) {
  cudaSetDevice(1);
  for (int index = 0; index < emulator::kDevices; ++index) {
    const Handle stream = cuda_backend().create_stream(index);
    const StreamGuard guard(Device::cuda(index), stream.get());
    EXPECT_THAT(to_vector<int>(full({5}, 7, DType::int32, Device::cuda(index))), Each(7));
  }
  int current = -1;
  cudaGetDevice(&current);
  EXPECT_EQ(current, 1);
  cudaSetDevice(0);
}

TEST(CudaBackend, TellsDevicesApart) {
  EXPECT_EQ(cuda_backend().identity(1), cuda_backend().identity(1));
  EXPECT_NE(cuda_backend().identity(1), cuda_backend().identity(2));
}

TEST(CudaBackend, GuardsNestAndBelongToOneThread) {
  const Handle outer = cuda_backend().create_stream(0);
  const Handle inner = cuda_backend().create_stream(0);
  const StreamGuard on_outer(kGpu, outer.get());
  {
    Gate gate(outer.get());
    std::thread([] { EXPECT_EQ(item(full({}, 1, DType::int32, kGpu)).to<int>(), 1); }).join();
    const StreamGuard on_inner(kGpu, inner.get());
    EXPECT_EQ(item(full({}, 2, DType::int32, kGpu)).to<int>(), 2);
  }
  const Gate inner_gate(inner.get());
  const Gate default_gate(nullptr);
  EXPECT_EQ(item(full({}, 3, DType::int32, kGpu)).to<int>(), 3);
}

TEST(CudaBackend, KeepsABlockUntilTheStreamThatMadeItIsThroughEvenIfDestroyed) {
  Handle stream = cuda_backend().create_stream(0);
  Gate gate(stream.get());
  DenseTensor x;
  {
    const StreamGuard guard(kGpu, stream.get());
    x = zeros({100}, DType::int32, kGpu);
  }
  stream.reset();
  const void* block = x.raw_data();
  std::thread([&] { x = {}; }).join();
  synchronize(kGpu);  // The default stream does not wait for the other one.
  expect_freed_only_after(gate, block);
}

TEST(CudaBackend, KeepsABlockUntilEveryStreamThatUsedAViewOfItIsThrough) {
  DenseTensor x = zeros({100}, DType::int32, kGpu);
  synchronize(kGpu);
  Handle stream = cuda_backend().create_stream(0);
  Gate gate(stream.get());
  std::thread([&] {
    cuda_backend().exchange_stream(0, stream.get());  // This thread never leaves it.
    fill_(narrow(x, 0, 50, 10), 1);
  }).join();
  stream.reset();
  const void* block = x.raw_data();
  x = {};
  expect_freed_only_after(gate, block);
}

TEST(CudaBackend, KeepsABlockOfTheDefaultStreamThatIsDroppedOnAnother) {
  Gate gate(nullptr);
  DenseTensor x = zeros({100}, DType::int32, kGpu);
  const void* block = x.raw_data();
  const Handle stream = cuda_backend().create_stream(0);
  const StreamGuard guard(kGpu, stream.get());
  x = {};
  expect_freed_only_after(gate, block);
}

TEST(CudaBackend, ReturnsALentBlockOnlyOnceOtherStreamsAreThrough) {
  std::atomic<int> live = 0;
  set_allocator(DeviceType::cuda, [&](Device device, std::size_t bytes) {
    EXPECT_EQ(current_stream(device), nullptr);
    void* block = nullptr;
    cudaMalloc(&block, bytes);
    ++live;
    return Handle(block, [&](void* address) {
      cudaFree(address);
      --live;
    });
  });
  DenseTensor x = empty({100}, DType::int32, kGpu);
  empty({100}, DType::int32, kGpu);
  set_allocator(DeviceType::cuda, nullptr);
  EXPECT_EQ(live, 1);

  const Handle stream = cuda_backend().create_stream(0);
  Gate gate(stream.get());
  {
    const StreamGuard guard(kGpu, stream.get());
    EXPECT_EQ(current_stream(kGpu), stream.get());
    fill_(x, 1);
  }
  x = {};
  let_streams_run();
  EXPECT_EQ(live, 1);
  gate.open();
  release_cached_memory(kGpu);
  EXPECT_EQ(live, 0);
}

TEST(CudaBackend, CapsUnusedMemoryWhateverIsLive) {
  constexpr std::size_t kCap = emulator::kDeviceBytes / 8;
  constexpr std::size_t kLive = emulator::kDeviceBytes / 2;
  Handle block = cuda_backend().allocate(0, kLive);
  EXPECT_NEAR(emulator::release_threshold(0), kLive + kCap, kCap / 4.0);
  block.reset();
  EXPECT_NEAR(emulator::release_threshold(0), kCap, kCap / 4.0);
}

TEST(CudaBackend, SaysWhenMemoryRunsOutAndCarriesOn) {
  EXPECT_THAT([] { empty({std::int64_t{1} << 40}, DType::uint8, Device::cuda(1)); },
              ThrowsMessage<DeviceError>(HasSubstr("out of memory on cuda:1 for 1099511627776")));
  EXPECT_THAT(to_vector<int>(zeros({3}, DType::int32, Device::cuda(1))), Each(0));
}

TEST(CudaBackend, ReusesPinnedMemoryUntilItIsReleased) {
  release_cached_memory(kGpu);
  const int before = emulator::pinned_allocations();
  for (std::size_t i = 1; i <= 10; ++i) cuda_backend().allocate_pinned((1 << 20) + i);
  EXPECT_EQ(emulator::pinned_allocations(), before + 1);
  release_cached_memory(kGpu);
  cuda_backend().allocate_pinned((1 << 20) + 1);
  EXPECT_EQ(emulator::pinned_allocations(), before + 2);
}

}  // namespace
}  // namespace stridemesh::test
