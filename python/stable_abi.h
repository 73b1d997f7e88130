#pragma once

// What Python's stable ABI hides. A build for one version of Python reads it straight from the
// object. The stable ABI is used from Python 3.12 on.

#include <array>
#include <cstddef>

#include <nanobind/nanobind.h>

namespace stridemesh::python {

#ifdef Py_LIMITED_API

/// A thread has a current state only while it holds the GIL.
inline bool holds_gil() { return PyThreadState_GetDict() != nullptr; }

inline bool has_iter(nanobind::handle object) {
  return PyType_GetSlot(Py_TYPE(object.ptr()), Py_tp_iter) != nullptr;
}

inline double float_value(nanobind::handle number) { return PyFloat_AsDouble(number.ptr()); }

/// Start, stop and step, which live as long as the slice.
inline std::array<PyObject*, 3> slice_parts(nanobind::handle slice) {
  return {slice.attr("start").ptr(), slice.attr("stop").ptr(), slice.attr("step").ptr()};
}

inline void prefetch_dict_entries(nanobind::handle /*object*/) {}

#else

/// With subinterpreters, it always says yes.
inline bool holds_gil() { return PyGILState_Check() != 0; }

inline bool has_iter(nanobind::handle object) { return Py_TYPE(object.ptr())->tp_iter != nullptr; }

inline double float_value(nanobind::handle number) { return PyFloat_AS_DOUBLE(number.ptr()); }

inline std::array<PyObject*, 3> slice_parts(nanobind::handle slice) {
  const auto* parts = reinterpret_cast<PySliceObject*>(slice.ptr());
  return {parts->start, parts->stop, parts->step};
}

inline void prefetch_dict_entries(nanobind::handle object) {
  if (!PyDict_CheckExact(object.ptr())) return;
  const auto* entries =
      reinterpret_cast<const std::byte*>(reinterpret_cast<PyDictObject*>(object.ptr())->ma_keys);
  __builtin_prefetch(entries);
  __builtin_prefetch(entries + 64);
}

#endif

}  // namespace stridemesh::python
