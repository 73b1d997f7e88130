#pragma once

/// @file
/// Tensors from and to other libraries, with no copy. It needs the DLPack header, 1.1 or later, so
/// `<stridemesh/stridemesh.h>` leaves it out. DLPack's structs name no stream, so a GPU tensor that
/// comes in must be ready on the current stream.

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/device_backend.h>

// A framework's own copy, such as <ATen/dlpack.h>, serves if it was included first.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#if !defined(DLPACK_MAJOR_VERSION) || DLPACK_MAJOR_VERSION != 1 || DLPACK_MINOR_VERSION < 1
#error "<stridemesh/dense/dlpack.h> needs DLPack 1.1 or a later 1.x"
#endif

namespace stridemesh {

// The structs name no stream. A GPU tensor that comes in must be ready on the current stream.

/// A tensor on the described memory.
/// @param owner It is kept until the last view is destroyed.
/// @aliases The result shares that memory.
/// @throws TypeError if no DType matches.
/// @throws ValueError if the type of device is unknown, or the struct is malformed.
inline DenseTensor from_dlpack(const DLTensor& tensor, std::shared_ptr<void> owner = {});

/// Takes `managed` over: its deleter runs once, when the last view dies or before this throws.
/// The result is read-only if the flags say so.
inline DenseTensor from_dlpack(DLManagedTensorVersioned* managed);
inline DenseTensor from_dlpack(DLManagedTensor* managed);

/// Describes `x` to another library. The strides may be negative.
/// @param stream The receiver's, if it has its own. It waits for the work queued so far, and the
///     memory is not reused before its work finishes. It must live until the deleter has run.
/// @aliases The result shares the memory of `x` until the receiver calls its deleter.
/// @throws ValueError if `x` has no storage.
inline DLManagedTensorVersioned* to_dlpack(const DenseTensor& x, std::optional<void*> stream = {});

/// The struct from before DLPack 1.0. It has no flags, so a read-only tensor is refused.
inline DLManagedTensor* to_legacy_dlpack(const DenseTensor& x, std::optional<void*> stream = {});

namespace detail {

inline DLDataType dtype_to_dlpack(const DTypeInfo& row) {
  return {row.dlpack, row.bits, row.lanes};
}

inline DType dtype_from_dlpack(DLDataType type) {
  for (const DTypeInfo& row : kDTypeTable) {
    if (type.code == row.dlpack && type.bits == row.bits && type.lanes == row.lanes)
      return row.dtype;
  }
  fail<TypeError>("from_dlpack", "no dtype has DLPack's type code ", type.code, " with ", type.bits,
                  " bits", type.lanes == 1 ? "" : concat(" and ", type.lanes, " lanes"));
}

inline DLDevice device_to_dlpack(Device device) {
  if (device.is_cpu()) return {kDLCPU, 0};
  return {device.type == DeviceType::cuda ? kDLCUDA : kDLExtDev, device.index};
}

inline Device device_from_dlpack(std::string_view op, int type, int index) {
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu();
  if (type != kDLCUDA && type != kDLCUDAManaged && type != kDLExtDev) {
    fail<ValueError>(op, "DLPack's device type ", type, " is neither the CPU nor CUDA");
  }
  const Device device{type == kDLExtDev ? DeviceType::custom : DeviceType::cuda, index};
  backend_of(op, device);
  return device;
}

template <class Managed>
void call_dlpack_deleter(Managed* managed) {
  if (managed != nullptr && managed->deleter != nullptr) managed->deleter(managed);
}

inline DenseTensor adopt_dlpack(const std::shared_ptr<DLManagedTensor>& managed) {
  if (!managed) fail<ValueError>("from_dlpack", "the pointer is null");
  return from_dlpack(managed->dl_tensor, managed);
}

inline DenseTensor adopt_dlpack(const std::shared_ptr<DLManagedTensorVersioned>& managed) {
  if (!managed) fail<ValueError>("from_dlpack", "the pointer is null");
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    fail<ValueError>("from_dlpack", "the tensor follows DLPack ", managed->version.major, ".",
                     managed->version.minor, ", but only 1.x can be read");
  }
  const DenseTensor x = from_dlpack(managed->dl_tensor, managed);
  return (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0 ? x.as_read_only() : x;
}

/// x's strides, with no minus sign on those that reach nothing: some receivers refuse any.
inline Dims dlpack_strides(const DenseTensor& x) {
  Dims strides = x.strides();
  for (int d = 0; d < x.ndim(); ++d) {
    if (x.shape()[d] == 1 || x.numel() == 0) strides[d] = std::abs(strides[d]);
  }
  return strides;
}

template <class Managed>
struct DLPackExport {
  /// The consumer lets go on the host, while its stream may still be using the memory.
  ~DLPackExport() {
    if (!consumer_stream) return;
    const Device device = storage.device();
    const StreamGuard consumer(device, *consumer_stream);
    backend_of("to_dlpack", device).record_use(device.index, storage.data());
    storage = {};
  }

  Managed managed;
  Storage storage;
  Dims shape;
  Dims strides;
  std::optional<void*> consumer_stream;
};

template <class Managed>
Managed* export_dlpack(const DenseTensor& x, std::optional<void*> consumer_stream) {
  using Export = DLPackExport<Managed>;
  check_has_storage("to_dlpack", x);
  if (consumer_stream) {
    DeviceBackend& backend = backend_of("to_dlpack", x.device());
    const Handle ready = backend.record_event(x.device().index);
    const StreamGuard consumer(x.device(), *consumer_stream);
    backend.wait_event(x.device().index, ready);
  }
  auto* kept = new Export{{}, x.storage(), x.shape(), dlpack_strides(x), consumer_stream};
  // Receivers differ on byte_offset, so the pointer is to the first element.
  kept->managed.dl_tensor = {.data = x.raw_data(),
                             .device = device_to_dlpack(x.device()),
                             .ndim = x.ndim(),
                             .dtype = dtype_to_dlpack(info_of(x.dtype())),
                             .shape = kept->shape.data(),
                             .strides = kept->strides.data(),
                             .byte_offset = 0};
  kept->managed.manager_ctx = kept;
  kept->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  return &kept->managed;
}

}  // namespace detail

inline DenseTensor from_dlpack(const DLTensor& tensor, std::shared_ptr<void> owner) {
  constexpr std::string_view kOp = "from_dlpack";
  const DType dtype = detail::dtype_from_dlpack(tensor.dtype);
  const Device device =
      detail::device_from_dlpack(kOp, tensor.device.device_type, tensor.device.device_id);
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    detail::fail<ValueError>(kOp, "the tensor has ", tensor.ndim, " dims and no valid shape");
  }
  const auto ndim = static_cast<std::size_t>(tensor.ndim);
  detail::check_ndim(kOp, ndim);
  const Dims shape(std::span<const std::int64_t>(tensor.shape, ndim));
  std::optional<Dims> strides;  // Before DLPack 1.2, null meant row-major.
  if (tensor.strides != nullptr)
    strides.emplace(std::span<const std::int64_t>(tensor.strides, ndim));
  auto* first = static_cast<std::byte*>(tensor.data);
  if (first != nullptr) first += tensor.byte_offset;
  return from_blob(first, dtype, shape, strides, device, std::move(owner));
}

inline DenseTensor from_dlpack(DLManagedTensorVersioned* managed) {
  return detail::adopt_dlpack(std::shared_ptr<DLManagedTensorVersioned>(
      managed, detail::call_dlpack_deleter<DLManagedTensorVersioned>));
}

inline DenseTensor from_dlpack(DLManagedTensor* managed) {
  return detail::adopt_dlpack(
      std::shared_ptr<DLManagedTensor>(managed, detail::call_dlpack_deleter<DLManagedTensor>));
}

inline DLManagedTensorVersioned* to_dlpack(const DenseTensor& x, std::optional<void*> stream) {
  auto* managed = detail::export_dlpack<DLManagedTensorVersioned>(x, stream);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = x.is_read_only() ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  return managed;
}

inline DLManagedTensor* to_legacy_dlpack(const DenseTensor& x, std::optional<void*> stream) {
  if (x.is_read_only()) {
    detail::fail<ValueError>(
        "to_legacy_dlpack", "the tensor of shape ", x.shape(),
        " is read-only, which only DLPack 1.0 and later can say; call clone()");
  }
  return detail::export_dlpack<DLManagedTensor>(x, stream);
}

}  // namespace stridemesh
