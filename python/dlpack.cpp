#include "dlpack.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include <stridemesh/dense/dlpack.h>
#include <stridemesh/transform/copy.h>

#include "arrays.h"
#include "docstrings.h"
#include "gil.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

using IntPair = std::pair<int, int>;

// The protocol's numbers for CUDA streams. Larger ones are handles.
constexpr std::intptr_t kUnorderedStream = -1;
constexpr std::intptr_t kLegacyStream = 1;

template <class Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <class Managed>
constexpr const char* kCapsuleName = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsedCapsuleName =
    kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

std::intptr_t own_stream_number(Device device) {
  void* stream = current_stream(device);
  return stream == nullptr ? kLegacyStream : reinterpret_cast<std::intptr_t>(stream);
}

template <class... Parts>
[[noreturn]] void refuse_import(nb::handle object, const Parts&... cause) {
  detail::fail<TypeError>("from_dlpack", "cannot take this ", nb::inst_name(object).c_str(), ": ",
                          cause...);
}

template <class Managed>
DenseTensor consume_capsule(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName<Managed>));
  PyCapsule_SetName(capsule.ptr(), kUsedCapsuleName<Managed>);
  return detail::adopt_dlpack(std::shared_ptr<Managed>(managed, [](Managed* finished) {
    // The deleter may take the GIL, which ends the thread once Python is shutting down.
    if (Py_IsInitialized() != 0) detail::call_dlpack_deleter(finished);
  }));
}

DenseTensor import_capsule(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName<DLManagedTensorVersioned>) != 0) {
    return consume_capsule<DLManagedTensorVersioned>(capsule);
  }
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName<DLManagedTensor>) != 0) {
    return consume_capsule<DLManagedTensor>(capsule);
  }
  refuse_import(capsule, nb::repr(capsule).c_str(), " is not an unused DLPack capsule");
}

DenseTensor request_array(nb::handle array) {
  IntPair where;
  if (!nb::try_cast(array.attr("__dlpack_device__")(), where)) {
    refuse_import(array, "its __dlpack_device__() is not a pair of integers");
  }
  const Device device = detail::device_from_dlpack("from_dlpack", where.first, where.second);
  // Always named for CUDA: left out, PyTorch would order nothing.
  const nb::object stream =
      device.type == DeviceType::cuda ? nb::cast(own_stream_number(device)) : nb::none();
  const nb::object request = array.attr("__dlpack__");
  try {
    const nb::tuple version = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
    return import_capsule(request(nb::arg("stream") = stream, nb::arg("max_version") = version,
                                  nb::arg("copy") = false));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return import_capsule(request(nb::arg("stream") = stream));
}

DenseTensor import_torch(nb::handle tensor) {
  static PyObject* share = nullptr;  // Not set by its initializer: an import lets go of the GIL.
  if (share == nullptr) {
    share =
        nb::object(nb::module_::import_("stridemesh._torch_memory").attr("share")).release().ptr();
  }
  return nb::cast<DenseTensor>(nb::handle(share)("from_dlpack", tensor));
}

bool is_torch_tensor(nb::handle object) {
  const nb::handle torch = loaded_torch();
  return torch && nb::isinstance(object, torch.attr("Tensor"));
}

/// from_dlpack(), or else a copy on the host that the array's own library makes.
DenseTensor import_or_copy(nb::handle array) {
  try {
    return from_dlpack(array);
  } catch (const Error&) {
    if (!nb::hasattr(array, "__dlpack__") || nb::hasattr(array.type(), "mask")) throw;
    if (nb::isinstance(array, numpy_attr("ndarray"))) {
      return *as_dense({"from_dlpack", "array"}, array);
    }
    nb::object capsule;
    try {
      capsule = array.attr("__dlpack__")(
          nb::arg("max_version") = nb::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION),
          nb::arg("dl_device") = IntPair(kDLCPU, 0), nb::arg("copy") = true);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
    }
    if (!capsule) throw;
    return import_capsule(capsule);
  }
}

DenseTensor import_as_asked(nb::handle array, nb::handle device, std::optional<bool> copy) {
  constexpr std::string_view kOp = "from_dlpack";
  const auto wanted = convert<std::optional<Device>>(kOp, "device", device);
  const bool may_copy = copy.value_or(wanted.has_value());
  const DenseTensor x = may_copy ? import_or_copy(array) : from_dlpack(array);
  declare_use(kOp, x);
  const Device target = wanted.value_or(x.device());
  if (copy == false && target != x.device()) {
    fail<ValueError>(kOp, "an array on ", x.device(), " cannot reach ", target, " with copy=False");
  }
  if (copy == false && is_torch_tensor(array) && watcher_of(x).is_none()) {
    fail<ValueError>(kOp, "a tensor with the conjugate or negation bit cannot be shared with ",
                     "copy=False");
  }
  const WithoutGil released;
  return copy == true && target == x.device() ? clone(x) : to(x, target);
}

template <class... Parts>
[[noreturn]] void refuse_export(const DenseTensor& x, const Parts&... cause) {
  throw nb::buffer_error(detail::concat("[__dlpack__] ", x, " ", cause...).c_str());
}

template <class Managed>
nb::object make_capsule(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, kCapsuleName<Managed>, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kCapsuleName<Managed>) == 0) return;  // A consumer has it.
    const nb::error_scope pending;
    detail::call_dlpack_deleter(
        static_cast<Managed*>(PyCapsule_GetPointer(self, kCapsuleName<Managed>)));
  });
  if (capsule == nullptr) {
    detail::call_dlpack_deleter(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

void check_consumer_stream(Device device, std::optional<std::intptr_t> stream) {
  if (!stream) return;
  if (device.is_cpu() ? *stream != kUnorderedStream : *stream == 0 || *stream < kUnorderedStream) {
    detail::fail<ValueError>("__dlpack__", *stream, " names no stream of ", device);
  }
}

std::optional<void*> consumer_stream_of(Device device, std::intptr_t number) {
  if (device.is_cpu() || number == kUnorderedStream) return std::nullopt;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the protocol passes handles as integers.
  return reinterpret_cast<void*>(number);
}

// Note [Exports to PyTorch]
// PyTorch writes through read-only memory, and some versions abort the process on a negative
// stride. A consumer does not give its name, but NumPy passes `dl_device=None` and PyTorch never
// does. So while PyTorch is loaded, any other consumer gets a copy of a read-only tensor, and an
// error for negative strides, where a copy would lose its writes.
nb::object export_capsule(const DenseTensor& x, std::optional<std::intptr_t> stream,
                          std::optional<IntPair> max_version, nb::handle dl_device,
                          std::optional<bool> copy) {
  Device device = x.device();
  if (!dl_device.is_none() && !dl_device.is(nb::ellipsis())) {
    IntPair where;
    if (!nb::try_cast(dl_device, where)) {
      detail::fail<TypeError>("__dlpack__", "dl_device must be a pair of integers, not ",
                              nb::repr(dl_device).c_str());
    }
    try {
      device = detail::device_from_dlpack("__dlpack__", where.first, where.second);
    } catch (const Error& error) {
      throw nb::buffer_error(error.what());
    }
  }
  check_consumer_stream(device, stream);

  const bool versioned = max_version && max_version->first >= DLPACK_MAJOR_VERSION;
  const bool may_be_torch = !dl_device.is_none() && loaded_torch();
  const bool unprotected = x.is_read_only() && (may_be_torch || !versioned);
  const bool copies = copy.value_or(unprotected || device != x.device());
  if (!copies) {
    if (device != x.device()) refuse_export(x, "cannot reach ", device, " without a copy");
    if (unprotected) refuse_export(x, "is read-only, which the consumer may ignore; call clone()");
    const Dims strides = detail::dlpack_strides(x);
    if (may_be_torch && std::any_of(strides.begin(), strides.end(), [](auto s) { return s < 0; })) {
      refuse_export(x, "has a negative stride, which PyTorch cannot take; call contiguous()");
    }
  }

  // The consumer's reads and writes are unseen. The wait is for peers, which may need the GIL.
  if (x.has_storage() && x.storage().block()->is_in_flight) {
    const WithoutGil unlocked;
    detail::wait_for_background(x, !copies && !x.is_read_only());
  }
  DenseTensor result = x;
  if (copies) {
    const WithoutGil unlocked;
    result = copy_(empty(x.shape(), x.dtype(), device), x);
  }
  const std::optional<void*> consumer = consumer_stream_of(device, stream.value_or(kLegacyStream));
  if (!versioned) return make_capsule(to_legacy_dlpack(result, consumer));
  // A copy that nobody asked for stays read-only, for the consumers that heed it.
  DLManagedTensorVersioned* managed =
      to_dlpack(!copy && x.is_read_only() ? result.as_read_only() : result, consumer);
  if (copies) managed->flags |= DLPACK_FLAG_BITMASK_IS_COPIED;
  return make_capsule(managed);
}

/// The consumer keeps the address, so PyTorch must no longer move the memory.
nb::object export_array(const DenseTensor& x, std::optional<std::intptr_t> stream,
                        std::optional<IntPair> max_version, nb::handle dl_device,
                        std::optional<bool> copy) {
  return OpScope::run(true, [&] {
    declare_use("__dlpack__", x);
    if (detail::is_recorded(x)) refuse_export(x, "requires a gradient; call detach() first");
    nb::object capsule = export_capsule(x, stream, max_version, dl_device, copy);
    const nb::object watcher = watcher_of(x);
    if (copy != true && !watcher.is_none()) watcher.attr("forbid_resizing")();
    return capsule;
  });
}

}  // namespace

DenseTensor import_array(nb::handle object) {
  try {
    return request_array(object);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    const nb::object dtype = nb::getattr(object, "dtype", nb::str("unknown"));
    refuse_import(object, nb::str(error.value()).c_str(), " (its dtype is ", nb::str(dtype).c_str(),
                  ")");
  }
}

bool speaks_dlpack(nb::handle object) {
  return PyCapsule_CheckExact(object.ptr()) || nb::hasattr(object.type(), "__dlpack__");
}

DenseTensor from_dlpack(nb::handle object) {
  if (nb::isinstance<DenseTensor>(object)) return nb::cast<DenseTensor>(object);
  if (PyCapsule_CheckExact(object.ptr())) return import_capsule(object);
  if (!nb::hasattr(object, "__dlpack__")) refuse_import(object, "it has no __dlpack__");
  if (is_torch_tensor(object)) return import_torch(object);
  if (nb::hasattr(object.type(), "mask")) refuse_import(object, "its mask would be lost");
  return import_array(object);
}

void bind_dlpack(nb::module_& module, nb::class_<DenseTensor>& tensor) {
  module.def(
      "from_dlpack",
      [](nb::handle array, nb::handle device, nb::handle copy) {
        const auto copies = convert<std::optional<bool>>("from_dlpack", "copy", copy);
        return OpScope::run(true, [&] { return nb::cast(import_as_asked(array, device, copies)); });
      },
      nb::arg("array").none(), nb::kw_only(), nb::arg("device") = nb::none(),
      nb::arg("copy") = nb::none(),
      nb::sig("def from_dlpack(array: object, *, device: _Device | None = None, "
              "copy: bool | None = None) -> DenseTensor"),
      docstring(R"(
Makes a `DenseTensor` of an array of NumPy, PyTorch or another DLPack library. No gradient flows
through it.
array: The array, or a DLPack capsule.
device: A device to copy the array to, if it is not there.
copy: True always copies, and False never does.
Returns: A tensor with the array's shape and dtype.
Aliases: Unless it is a copy, the tensor is on the array's memory and keeps that alive. It
  is read-only if the array is.
TypeError: The array is sparse, masked, or of a dtype that stridemesh lacks.
ValueError: A copy is needed, but `copy` is False.
>>> array = np.zeros(3)
>>> sm.from_dlpack(array)[1] = 7
>>> array
array([0., 7., 0.]))")
          .c_str());
  tensor.def("__dlpack__", &export_array, nb::kw_only(), nb::arg("stream") = nb::none(),
             nb::arg("max_version") = nb::none(), nb::arg("dl_device").none() = nb::ellipsis(),
             nb::arg("copy") = nb::none(),
             nb::sig("def __dlpack__(self, *, stream: int | None = None, "
                     "max_version: tuple[int, int] | None = None, "
                     "dl_device: tuple[int, int] | None = None, "
                     "copy: bool | None = None) -> typing.Any"),
             "A DLPack capsule on this tensor's memory. `stream` is the consumer's.");
  tensor.def(
      "__dlpack_device__",
      [](const DenseTensor& x) {
        const DLDevice device = detail::device_to_dlpack(x.device());
        return IntPair(device.device_type, device.device_id);
      },
      "DLPack's device type and index.");
}

}  // namespace stridemesh::python
