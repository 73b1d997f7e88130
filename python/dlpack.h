#pragma once

// DLPack's Python protocol, both ways. All of it needs the GIL.

#include <nanobind/nanobind.h>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::python {

/// Whether `object` is a DLPack capsule or has `__dlpack__`.
bool speaks_dlpack(nanobind::handle object);

/// A tensor on the memory of an array or a capsule, ordered on this thread's current stream.
/// Throws TypeError, naming the object, if it cannot be shared.
DenseTensor from_dlpack(nanobind::handle object);

/// from_dlpack() by `__dlpack__` alone, with no care for PyTorch.
DenseTensor import_array(nanobind::handle object);

/// Adds from_dlpack() to the module, and `__dlpack__` and `__dlpack_device__` to the class.
void bind_dlpack(nanobind::module_& module, nanobind::class_<DenseTensor>& tensor);

}  // namespace stridemesh::python
