#include <atomic>
#include <memory>
#include <thread>

#include <gmock/gmock.h>

#include <stridemesh/dense/allocator.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/transform/creation.h>

#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using detail::Handle;
using ::testing::Each;

class Backend : public OnEachDevice {
 protected:
  static DeviceBackend& backend() { return detail::backend_of("test", device()); }
};
STRIDEMESH_ON_EACH_DEVICE(Backend);

TEST_P(Backend, AnEventOrdersOneStreamBehindAnother) {
  const Handle stream = backend().create_stream(0);
  DenseTensor x;
  Handle filled;
  {
    const StreamGuard guard(device(), stream.get());
    x = empty({1 << 18}, DType::int32, device());
    for (int i = 1; i <= 100; ++i) fill_(x, i);
    filled = backend().record_event(0);
  }
  backend().wait_event(0, filled);
  EXPECT_THAT(to_vector<int>(x), Each(100));
}

TEST_P(Backend, ABlockDroppedOnAnotherThreadIsNotReusedUnderQueuedWork) {
  const Handle stream = backend().create_stream(0);
  DenseTensor dropped = empty({1 << 18}, DType::int32, device());
  synchronize(device());
  {
    const StreamGuard guard(device(), stream.get());
    for (int i = 0; i < 100; ++i) fill_(dropped, 1);
  }
  std::thread([&] { dropped = {}; }).join();
  const DenseTensor next = full({1 << 18}, 2, DType::int32, device());
  {
    const StreamGuard guard(device(), stream.get());
    synchronize(device());
  }
  release_cached_memory(device());
  EXPECT_THAT(to_vector<int>(next), Each(2));
}

TEST_P(Backend, TensorsLiveInTheMemoryOfTheCallersAllocator) {
  std::atomic<int> live = 0;
  void* last = nullptr;
  set_allocator(GetParam(), [&](Device on, std::size_t bytes) {
    EXPECT_EQ(on, device());
    EXPECT_EQ(bytes, 32U);
    ++live;
    Handle block = backend().allocate(on.index, bytes);
    last = block.get();
    return Handle(last, [&live, block](void*) { --live; });
  });
  DenseTensor caller_owned = full({5}, 3, DType::int32, device());
  EXPECT_TRUE(set_allocator(GetParam(), nullptr));
  const DenseTensor pooled = clone(caller_owned);
  EXPECT_EQ(caller_owned.raw_data(), last);
  EXPECT_EQ(live, 1);
  caller_owned = {};
  EXPECT_EQ(live, 0);
  EXPECT_THAT(to_vector<int>(pooled), Each(3));
}

TEST(CallerAllocator, MustGiveAnAlignedBlock) {
  set_allocator(DeviceType::cpu, [](Device, std::size_t) { return nullptr; });
  EXPECT_REFUSED(DeviceError, "out of memory on cpu for 12 bytes", empty({3}));
  alignas(16) char bytes[32];
  set_allocator(DeviceType::cpu, [&](Device, std::size_t) { return Handle(Handle(), bytes + 4); });
  EXPECT_REFUSED(DeviceError, "not aligned to 16", empty({3}));
  set_allocator(DeviceType::cpu, nullptr);
}

class IdleBackend final : public DeviceBackend {
 public:
  explicit IdleBackend(std::string name) : name_(std::move(name)) {}
  std::string name() override { return name_; }
  int device_count() override { return 0; }
  Handle allocate(int, std::size_t) override { return {}; }
  void copy_to_host(int, void*, const void*, std::size_t) override {}
  void copy_from_host(int, void*, const void*, std::size_t) override {}

 private:
  std::string name_;
};

TEST(RegisterBackend, RefusesASecondOneAndAnIncompleteOne) {
  EXPECT_EQ(to_string(test_device(2)), "testdev:2");
  const auto add = [](const char* name, const std::vector<Kernel>& kernels) {
    register_backend(std::make_unique<IdleBackend>(name), kernels);
  };
  std::vector<Kernel> kernels = reference_kernels();
  EXPECT_REFUSED(ValueError, "testdev is already registered", add("npu", kernels));
  EXPECT_REFUSED(ValueError, "a name of its own", add("cuda", kernels));
  EXPECT_REFUSED(ValueError, "is null", register_backend(nullptr, kernels));
  for (Kernel& kernel : kernels) {
    if (kernel.op == "exp") std::erase(kernel.dtypes, DType::float64);
  }
  EXPECT_REFUSED(ValueError, "needs: exp (float64)", add("npu", kernels));
  kernels = reference_kernels();
  std::erase_if(kernels, [](const Kernel& kernel) { return kernel.op == "index_put"; });
  for (Kernel& kernel : kernels) {
    if (kernel.op == "fill") std::erase(kernel.dtypes, DType::int8);
  }
  EXPECT_REFUSED(ValueError, "needs: fill (int8), index_put", add("npu", kernels));
  kernels.push_back(kernels.front());
  EXPECT_REFUSED(ValueError, "npu has two", add("npu", kernels));
  EXPECT_THAT(to_vector<int>(full({2}, 1, DType::int32, test_device())), Each(1));
}

TEST(TestDevice, FaultsWhenTheHostTouchesItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const DenseTensor x = empty({4}, DType::uint8, test_device());
  EXPECT_THAT(to_vector<std::uint8_t>(x), Each(static_cast<std::uint8_t>(kPoison)));
  EXPECT_DEATH(*static_cast<volatile std::uint8_t*>(x.data<std::uint8_t>()) = 0, "");
}

TEST(TestDevice, RefusesHostMemoryAndAnotherDevices) {
  int on_host = 0;
  EXPECT_THROW(fill_(from_blob(&on_host, DType::int32, {}, {}, test_device()), 1), DeviceError);
  const DenseTensor x = empty({}, DType::int32, test_device(1));
  EXPECT_THROW(item(from_blob(x.raw_data(), DType::int32, {}, {}, test_device(0))), DeviceError);
}

}  // namespace
}  // namespace stridemesh::test
