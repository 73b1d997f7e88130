// A device pointer is a heap address with high bits set that no process can map. So allocation is
// as cheap as malloc, and ASan still sees overruns and uses after free.

#include "support/test_device.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <stridemesh/kernels/backend.h>

namespace stridemesh::test {
namespace {

using Handle = DeviceBackend::Handle;

constexpr int kAddressBits = 48;
constexpr std::size_t kAlignment = 64;

[[noreturn]] void refuse(const std::string& cause) {
  throw DeviceError(std::string("[test device] ").append(cause));
}

constexpr std::uintptr_t tag_of(int index) { return 0x80U | static_cast<unsigned>(index); }
std::uintptr_t tag_in(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) >> kAddressBits;
}

std::byte* flip_tag(int index, const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer) ^ (tag_of(index) << kAddressBits);
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Handle poisoned_block(std::size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
    refuse(std::to_string(bytes).append(" bytes do not fit: out of memory"));
  }
  std::memset(data, static_cast<int>(kPoison), bytes);
  return {data, std::free};
}

void check_on_host(const void* pointer) {
  if (tag_in(pointer) != 0) refuse("got a device pointer for the host");
}

class TestBackend final : public DeviceBackend {
 public:
  std::string name() override { return "testdev"; }
  int device_count() override { return kTestDeviceCount; }

  Handle allocate(int index, std::size_t bytes) override {
    const Handle block = poisoned_block(bytes);
    return {block, flip_tag(index, block.get())};
  }

  Handle allocate_pinned(std::size_t bytes) override { return poisoned_block(bytes); }

  void copy_to_host(int index, void* host, const void* source, std::size_t bytes) override {
    check_on_host(host);
    if (bytes > 0) std::memcpy(host, host_address(index, source), bytes);
  }

  void copy_from_host(int index, void* target, const void* host, std::size_t bytes) override {
    check_on_host(host);
    if (bytes > 0) std::memcpy(host_address(index, target), host, bytes);
  }
};

DenseTensor on_host(const DenseTensor& x, Device device) {
  if (!x.has_storage()) return x;
  if (x.device() != device) {
    refuse(to_string(device).append(" was given a tensor on ").append(to_string(x.device())));
  }
  const Storage& storage = x.storage();
  std::byte* data = storage.nbytes() > 0 ? host_address(device.index, storage.data()) : nullptr;
  return {Storage::borrow(data, storage.nbytes()),
          x.dtype(),
          x.shape(),
          x.strides(),
          x.offset(),
          x.memory_layout()};
}

void install(std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.function = [run = std::move(kernel.function)](std::span<const DenseTensor> tensors,
                                                         std::span<const Scalar> attributes) {
      std::vector<DenseTensor> mapped;
      mapped.reserve(tensors.size());
      for (const DenseTensor& x : tensors) mapped.push_back(on_host(x, tensors.front().device()));
      run(mapped, attributes);
    };
  }
  register_backend(std::make_unique<TestBackend>(), std::move(kernels));
}

}  // namespace

Device test_device(int index) {
  static std::once_flag installed;
  std::call_once(installed, [] { install(reference_kernels()); });
  return Device::custom(index);
}

Device test_device_that_only_moves() {
  std::vector<Kernel> kernels = reference_kernels();
  std::erase_if(kernels, [](const Kernel& kernel) {
    const std::string& op = kernel.op;
    return op != "copy" && op != "cast" && op != "fill" && op != "combine" &&
           !op.starts_with("index_") && !op.starts_with("mask_");
  });
  install(std::move(kernels));
  return Device::custom();
}

std::byte* host_address(int index, const void* pointer) {
  if (tag_in(pointer) != tag_of(index)) {
    refuse(to_string(Device::custom(index)).append(" was given a pointer that is not its own"));
  }
  return flip_tag(index, pointer);
}

}  // namespace stridemesh::test
