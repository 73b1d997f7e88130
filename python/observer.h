#pragma once

// Note [Observing calls]
//
// stridemesh.torch builds PyTorch's graph by watching the calls of one thread. Before each, it gets
// observer(name, args, ends_with_out), with the defaults filled in. It may raise, or change the
// list. It returns a function that is given the result and returns the one for the caller. What the
// observer and the op call themselves is not watched.

#include <functional>
#include <span>
#include <string_view>

#include <nanobind/nanobind.h>

namespace stridemesh::python {

/// This thread's observer, or null. Whoever sets it keeps it alive.
inline thread_local PyObject* current_observer = nullptr;

/// Sets this thread's observer, or none, and returns the one before.
nanobind::object exchange_observer(nanobind::handle observer);

nanobind::object call_observed(std::string_view name, std::span<const nanobind::handle> args,
                               bool ends_with_out,
                               const std::function<nanobind::object(const nanobind::handle*)>& run);

}  // namespace stridemesh::python
