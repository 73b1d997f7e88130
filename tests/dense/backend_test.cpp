#include <thread>

#include <gmock/gmock.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/transform/creation.h>

#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using detail::Handle;
using ::testing::Each;

class Backend : public OnEachDevice {
 protected:
  static detail::DeviceBackend& backend() { return detail::backend_of("test", device()); }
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
