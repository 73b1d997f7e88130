#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include <stridemesh/dense/device.h>

namespace stridemesh {

/// Memory and ordering on one type of device; register_backend() adds one. Any thread may call it,
/// and all work is ordered on that thread's current stream of the device `index`. A device without
/// streams keeps the defaults. Failures throw DeviceError.
class DeviceBackend {
 public:
  /// Memory, a stream or an event. Dropping the last copy releases it.
  using Handle = std::shared_ptr<void>;

  virtual ~DeviceBackend() = default;

  /// What messages call this type of device, as in "cuda:1".
  virtual std::string name() = 0;
  /// How many devices of this type the process can use.
  virtual int device_count() = 0;
  /// Why device_count() is 0.
  virtual std::string why_unavailable() { return "none was found"; }
  /// Tells the devices of a host apart, even between processes that number them differently.
  virtual std::string identity(int index) { return std::to_string(index); }

  /// Aligned to at least 64 bytes. It may be dropped while work on it is still queued.
  virtual Handle allocate(int index, std::size_t bytes) = 0;
  /// Host memory that the device copies to and from at full speed.
  virtual Handle allocate_pinned(std::size_t bytes);
  /// Wraps a block from the caller's allocator, to hold it until other streams finish with it.
  virtual Handle adopt(int /*index*/, Handle block, std::size_t /*bytes*/) { return block; }
  /// Work on the current stream uses the block around `address`, which must not be reused under it.
  virtual void record_use(int /*index*/, const void* /*address*/) {}
  /// Gives the unused blocks of its pool back to the system.
  virtual void release_cached(int /*index*/) {}

  /// Returns once `host` holds the bytes.
  virtual void copy_to_host(int index, void* host, const void* source, std::size_t bytes) = 0;
  /// Returns once `host` may be changed or freed.
  virtual void copy_from_host(int index, void* target, const void* host, std::size_t bytes) = 0;

  /// Waits for the current stream.
  virtual void synchronize(int /*index*/) {}
  /// A stream that runs beside all others.
  virtual Handle create_stream(int /*index*/) { return {}; }
  /// This thread's current stream.
  virtual void* current_stream(int /*index*/) noexcept { return nullptr; }
  /// Sets this thread's current stream and returns the one before.
  virtual void* exchange_stream(int /*index*/, void* /*stream*/) noexcept { return nullptr; }
  /// Marks the work queued so far.
  virtual Handle record_event(int /*index*/) { return {}; }
  /// Makes later work wait for `event`, without blocking the host.
  virtual void wait_event(int /*index*/, const Handle& /*event*/) {}
};

namespace detail {

using Handle = DeviceBackend::Handle;

DeviceBackend& host_backend();
/// The real one, or a stub with no devices in a build without CUDA.
DeviceBackend& cuda_backend();
/// What serves DeviceType::custom, or null.
DeviceBackend* custom_backend();
/// It is never destroyed, since static tensors may die later.
void set_custom_backend(std::unique_ptr<DeviceBackend> backend);

/// The back end of `device`, or a DeviceError that says why the device cannot be used.
DeviceBackend& backend_of(std::string_view op, Device device);

}  // namespace detail
}  // namespace stridemesh
