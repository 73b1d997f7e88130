#pragma once

// Questions to PyTorch's tensors and storages, for loops over thousands of them. Each is one call
// of a method that PyTorch has written in C. They need the GIL.

#include <cstddef>
#include <cstdint>

#include <nanobind/nanobind.h>

namespace stridemesh::python {

class TorchCalls {
 public:
  /// Null if PyTorch raises.
  nanobind::object shard(nanobind::handle dtensor) const {
    return or_null(PyObject_GetAttr(dtensor.ptr(), local_tensor_.ptr()));
  }
  nanobind::object spec(nanobind::handle dtensor) const {
    return or_null(PyObject_GetAttr(dtensor.ptr(), spec_.ptr()));
  }
  nanobind::object storage(nanobind::handle tensor) const { return call(tensor, untyped_storage_); }

  std::byte* data(nanobind::handle tensor_or_storage) const {
    const nanobind::object address = call(tensor_or_storage, data_ptr_);
    return address ? static_cast<std::byte*>(PyLong_AsVoidPtr(address.ptr())) : nullptr;
  }
  /// -1 if PyTorch raises.
  std::int64_t bytes(nanobind::handle storage) const {
    const Py_ssize_t count = PyObject_Length(storage.ptr());
    if (count < 0) or_null(nullptr);
    return count;
  }
  bool is_neg(nanobind::handle tensor) const { return !call(tensor, is_neg_).is(Py_False); }
  bool is_conj(nanobind::handle tensor) const { return !call(tensor, is_conj_).is(Py_False); }

  /// The objects lie all over the heap, and the last copy has emptied the caches.
  static void prefetch(nanobind::handle object) { __builtin_prefetch(object.ptr(), 1); }

  static void increment_versions(nanobind::handle tensors) {
    static PyObject* increment = nullptr;  // Not set by its initializer: an import frees the GIL.
    if (increment == nullptr) {
      const nanobind::module_ graph = nanobind::module_::import_("torch.autograd.graph");
      increment = nanobind::object(graph.attr("increment_version")).release().ptr();
    }
    const nanobind::handle function(increment);
    function(tensors);
  }

  /// Made once, and never destroyed.
  static const TorchCalls& get() {
    static const TorchCalls* calls = nullptr;  // The GIL guards it.
    if (calls == nullptr) calls = new TorchCalls;
    return *calls;
  }

 private:
  static nanobind::handle name(const char* text) { return PyUnicode_InternFromString(text); }

  static nanobind::object or_null(PyObject* result) {
    if (result != nullptr) return nanobind::steal(result);
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nanobind::python_error();
    PyErr_Clear();
    return {};
  }

  static nanobind::object call(nanobind::handle object, nanobind::handle method) {
    PyObject* const self = object.ptr();
    return or_null(PyObject_VectorcallMethod(method.ptr(), &self, 1, nullptr));
  }

  nanobind::handle local_tensor_ = name("_local_tensor");
  nanobind::handle spec_ = name("_spec");
  nanobind::handle untyped_storage_ = name("untyped_storage");
  nanobind::handle data_ptr_ = name("data_ptr");
  nanobind::handle is_neg_ = name("is_neg");
  nanobind::handle is_conj_ = name("is_conj");
};

}  // namespace stridemesh::python
