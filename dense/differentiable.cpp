#include <utility>

#include <stridemesh/dense/differentiable.h>
#include <stridemesh/dense/error.h>

namespace stridemesh {
namespace {

thread_local bool grad_is_enabled = true;

}  // namespace

bool is_grad_enabled() { return grad_is_enabled; }

GradMode::GradMode(bool enabled) : before_(std::exchange(grad_is_enabled, enabled)) {}

GradMode::~GradMode() { grad_is_enabled = before_; }

detail::StorageGrad& detail::StorageGradSlot::made() {
  if (get() == nullptr) {
    auto* own = new StorageGrad;
    StorageGrad* none = nullptr;
    if (!made_.compare_exchange_strong(none, own)) delete own;
  }
  return *get();
}

void detail::set_grad_enabled(bool enabled) { grad_is_enabled = enabled; }

void detail::refuse_unrecorded_write(std::string_view op) {
  fail<ValueError>(op, "the target requires a gradient, and this op has none; call it under ",
                   "no_grad()");
}

}  // namespace stridemesh
