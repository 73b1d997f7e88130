#include "torch_cuda.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include <stridemesh/dense/allocator.h>

#include "arguments.h"
#include "gil.h"

namespace stridemesh::python {
namespace {

/// By GPU. Entries are never erased, as the functions may let other threads run.
std::map<int, nb::object>& followed_streams() {
  static auto* const functions = new std::map<int, nb::object>;  // Python ends before it would.
  return *functions;
}

thread_local std::vector<Device> chosen_devices;

void* pointer_from(const nb::object& address) {
  void* pointer = PyLong_AsVoidPtr(address.ptr());
  if (pointer == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return pointer;
}

void free_block(const nb::object& free, void* block) {
  try {
    free(reinterpret_cast<std::uintptr_t>(block));
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) return PyErr_SetInterrupt();
    error.discard_as_unraisable(free);
  }
}

std::shared_ptr<void> allocate_block(const SharedObject& allocate, const SharedObject& free,
                                     Device device, std::size_t bytes) {
  if (Py_IsInitialized() == 0) return nullptr;
  const WithGil held;
  run_deferred();  // The blocks that this op has dropped can be used again.
  void* block = nullptr;
  try {
    const auto stream = reinterpret_cast<std::uintptr_t>(current_stream(device));
    const nb::tuple args = nb::make_tuple(bytes, device.index, stream);
    PyObject* address =
        sleep_if_ended([&] { return PyObject_CallObject(allocate->ptr(), args.ptr()); });
    if (address == nullptr) throw nb::python_error();
    block = pointer_from(nb::steal(address));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail<DeviceError>("allocate", "PyTorch cannot give ", bytes, " bytes on ", device, ": ",
                      nb::str(error.value()).c_str());
  }
  if (block == nullptr) return nullptr;
  return {block, [free](void* unused) { defer_to_gil([=] { free_block(*free, unused); }); }};
}

}  // namespace

void follow_cuda_stream(int index, nb::handle current_stream) {
  if (!current_stream.is_none()) {
    // What is queued, and what the pool keeps, belongs to the time before.
    const WithoutGil released;
    release_cached_memory(Device::cuda(index));
  }
  followed_streams()[index] = nb::borrow(current_stream);
}

void enter_torch_streams(std::list<StreamGuard>& guards) {
  for (const auto& [index, entry] : followed_streams()) {
    const Device device = Device::cuda(index);
    if (entry.is_none() || std::ranges::count(chosen_devices, device) > 0) continue;
    const nb::object function = entry;
    void* stream = pointer_from(function(index));
    if (stream != current_stream(device)) guards.emplace_back(device, stream);
  }
}

ChosenStream::ChosenStream(Device device, void* stream) : guard_(device, stream), device_(device) {
  chosen_devices.push_back(device);
}

ChosenStream::~ChosenStream() {
  const auto own = std::ranges::find(chosen_devices, device_);
  if (own != chosen_devices.end()) chosen_devices.erase(own);
}

nb::object chosen_stream(int index) {
  const Device device = Device::cuda(index);
  if (std::ranges::count(chosen_devices, device) == 0) return nb::none();
  return nb::int_(reinterpret_cast<std::uintptr_t>(current_stream(device)));
}

void set_cuda_allocator(nb::handle allocate, nb::handle free) {
  if (allocate.is_none()) {
    set_allocator(DeviceType::cuda, nullptr);
    return;
  }
  set_allocator(DeviceType::cuda,
                [allocate = share(nb::borrow(allocate)), free = share(nb::borrow(free))](
                    Device device, std::size_t bytes) {
                  return allocate_block(allocate, free, device, bytes);
                });
}

}  // namespace stridemesh::python
