#pragma once

#include <cstdint>
#include <string>

namespace stridemesh {

/// A kind of device. `custom` is a back end that the program adds with register_backend().
enum class DeviceType : std::uint8_t { cpu, cuda, custom };

/// One device of this process. By default it is the CPU.
struct Device {
  /// The `type` of the device, and its `index` among those of that type.
  DeviceType type = DeviceType::cpu;
  int index = 0;

  /// cpu(), cuda() and custom() name a device of that type, which need not exist.
  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceType::cuda, index}; }
  static constexpr Device custom(int index = 0) { return {DeviceType::custom, index}; }

  /// Whether its memory is host memory.
  constexpr bool is_cpu() const { return type == DeviceType::cpu; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu", "cuda", or the name of the custom back end.
std::string to_string(DeviceType type);
/// "cpu" or "cuda:1".
std::string to_string(Device device);

/// How many devices of this type can be used: 0 without the back end, the driver or the hardware.
int device_count(DeviceType type);

/// Where a kernel queues this thread's work on `device` (a cudaStream_t). Null is the default
/// stream.
void* current_stream(Device device);

/// Waits for the work on this thread's current stream of `device`.
void synchronize(Device device);

/// Gives the unused blocks of the device's memory pool back to the system.
void release_cached_memory(Device device);

/// While it lives, this thread's work on `device` goes to a stream of the host program (a
/// cudaStream_t). Otherwise it goes to the default stream.
class StreamGuard {
 public:
  /// Makes `stream` the current one. The destructor brings the previous one back.
  StreamGuard(Device device, void* stream);
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard();

 private:
  Device device_;
  void* previous_;
};

}  // namespace stridemesh
