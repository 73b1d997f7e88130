#pragma once

// Once Python shuts down, it ends any other thread that asks for the GIL by unwinding its stack.
// Through a destructor or a `catch (...)`, that aborts the process. Such a thread sleeps instead.

#include <functional>
#include <memory>

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace stridemesh::python {

/// Calls a function of Python's C interface that may ask for the GIL.
template <class Function>
auto sleep_if_ended(Function function) noexcept {
  try {
    return function();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

/// While it lives, other threads run Python.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    sleep_if_ended([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

/// While it lives, this thread may run Python.
class WithGil {
 public:
  WithGil() : state_(sleep_if_ended([] { return PyGILState_Ensure(); })) {}
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// Runs `work` now if this thread holds the GIL, and otherwise in the next run_deferred(). It never
/// waits for the GIL, whose holder may be waiting for this thread. Once Python has ended, nothing
/// runs. `work` must not throw.
void defer_to_gil(std::function<void()> work);

/// Needs the GIL.
void run_deferred();

/// A Python object that any thread may drop, even after Python has ended.
using SharedObject = std::shared_ptr<nanobind::object>;
SharedObject share(nanobind::object object);

}  // namespace stridemesh::python
