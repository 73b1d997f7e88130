#pragma once

#include <algorithm>
#include <exception>
#include <functional>
#include <string_view>

#include <stridemesh/io/state_dict.h>

#include "define.h"

namespace stridemesh::python {

using Path = std::filesystem::path;

/// Runs a file op that may call back into Python. The library turns what a callback raises into an
/// error on every rank; the rank that raised it gets the original.
class FileCall {
 public:
  /// Handles are borrowed from the call's arguments.
  FileCall(std::string_view op, nb::handle progress) : progress_(progress) {
    if (progress.is_none()) return;
    const WithGil held;
    if (PyCallable_Check(progress.ptr()) == 0) refuse({op, "progress"}, "a function", progress);
  }

  void call_back(const std::function<void()>& callback) {
    const WithGil held;
    try {
      callback();
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
      throw;
    }
  }

  template <class Op>
  auto run(const Op& op) {
    Progress listener;
    if (!progress_.is_none()) {
      listener = [this](Int done, Int total) { call_back([&] { progress_(done, total); }); };
    }
    try {
      return op(listener);
    } catch (const Error&) {
      if (raised_) std::rethrow_exception(raised_);
      throw;
    }
  }

 private:
  nb::handle progress_;
  std::exception_ptr raised_;
};

inline std::optional<int> as_count(std::optional<Int> number) {
  if (!number) return std::nullopt;
  return static_cast<int>(std::clamp<Int>(*number, INT32_MIN, INT32_MAX));
}

/// The 'tensors', 'metadata' and 'values' that inspect() gives.
nb::dict describe_contents(const FileInfo& info);

/// Python waits for the save before it exits, also in a child of multiprocessing, which runs no
/// exit handlers. It needs the GIL.
SaveHandle awaited_at_exit(SaveHandle handle);

}  // namespace stridemesh::python
