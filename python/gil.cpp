#include "gil.h"

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include <stridemesh/dense/fork.h>

#include "stable_abi.h"

namespace stridemesh::python {
namespace {

struct Deferred {
  detail::ForkSafe<> mutex;
  std::vector<std::function<void()>> work;
};

std::atomic<bool> has_deferred = false;  // Spares most ops the lock.

Deferred& deferred() {
  return detail::lasting([] { return Deferred(); });
}

}  // namespace

void defer_to_gil(std::function<void()> work) {
  if (Py_IsInitialized() == 0) return;
  if (holds_gil()) {
    const WithGil held;  // The check may say yes in error.
    const nanobind::error_scope pending;
    sleep_if_ended([&] { work(); });
    return;
  }
  const std::lock_guard lock(deferred().mutex);
  deferred().work.push_back(std::move(work));
  has_deferred = true;
}

void run_deferred() {
  if (!has_deferred) return;
  std::vector<std::function<void()>> due;
  {
    const std::lock_guard lock(deferred().mutex);
    due.swap(deferred().work);
    has_deferred = false;
  }
  for (const auto& work : due) work();
}

SharedObject share(nanobind::object object) {
  return {new nanobind::object(std::move(object)),
          [](nanobind::object* kept) { defer_to_gil([kept] { delete kept; }); }};
}

}  // namespace stridemesh::python
