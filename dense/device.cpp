#include <atomic>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>

namespace stridemesh {
namespace {

std::atomic<detail::DeviceBackend*> custom_backend{nullptr};

detail::DeviceBackend* find_backend(DeviceType type) {
  if (type == DeviceType::cpu) return &detail::host_backend();
  return type == DeviceType::cuda ? &detail::cuda_backend() : custom_backend.load();
}

}  // namespace

void detail::install_custom_backend(DeviceBackend& backend) { custom_backend = &backend; }

detail::DeviceBackend& detail::backend_of(std::string_view op, Device device) {
  DeviceBackend* backend = find_backend(device.type);
  if (backend == nullptr) fail<DeviceError>(op, "cannot use ", device, ": it has no back end");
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
  return type == DeviceType::cuda ? "cuda" : "custom";
}

std::string to_string(Device device) {
  return device.is_cpu() ? "cpu" : detail::concat(device.type, ":", device.index);
}

int device_count(DeviceType type) {
  detail::DeviceBackend* backend = find_backend(type);
  return backend == nullptr ? 0 : backend->device_count();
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
