#include <atomic>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>

namespace stridemesh {
namespace {

std::atomic<DeviceBackend*> registered_backend{nullptr};

DeviceBackend* find_backend(DeviceType type) {
  if (type == DeviceType::cpu) return &detail::host_backend();
  return type == DeviceType::cuda ? &detail::cuda_backend() : detail::custom_backend();
}

}  // namespace

DeviceBackend::Handle DeviceBackend::allocate_pinned(std::size_t bytes) {
  return detail::host_backend().allocate(0, bytes);
}

DeviceBackend* detail::custom_backend() { return registered_backend; }

void detail::set_custom_backend(std::unique_ptr<DeviceBackend> backend) {
  registered_backend = backend.release();
}

DeviceBackend& detail::backend_of(std::string_view op, Device device) {
  DeviceBackend* backend = find_backend(device.type);
  if (backend == nullptr) {
    fail<DeviceError>(op, "cannot use ", device, ": it has no back end; call register_backend()");
  }
  const int count = backend->device_count();
  if (count == 0) fail<DeviceError>(op, "cannot use ", device, ": ", backend->why_unavailable());
  if (device.index < 0 || device.index >= count) {
    fail<DeviceError>(op, "cannot use ", device.type, " device ", device.index, ": there are ",
                      count);
  }
  return *backend;
}

std::string to_string(DeviceType type) {
  if (type == DeviceType::cpu) return "cpu";
  if (type == DeviceType::cuda) return "cuda";  // Asking its back end would wake the driver.
  return detail::custom_backend() != nullptr ? detail::custom_backend()->name() : "custom";
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : detail::concat(device.type, ":", device.index);
}

int device_count(DeviceType type) {
  DeviceBackend* backend = find_backend(type);
  return backend == nullptr ? 0 : backend->device_count();
}

void* current_stream(Device device) {
  return detail::backend_of("current_stream", device).current_stream(device.index);
}

void synchronize(Device device) {
  detail::backend_of("synchronize", device).synchronize(device.index);
}

void release_cached_memory(Device device) {
  detail::backend_of("release_cached_memory", device).release_cached(device.index);
}

StreamGuard::StreamGuard(Device device, void* stream)
    : device_(device),
      previous_(detail::backend_of("StreamGuard", device).exchange_stream(device.index, stream)) {}

StreamGuard::~StreamGuard() {
  find_backend(device_.type)->exchange_stream(device_.index, previous_);
}

}  // namespace stridemesh
