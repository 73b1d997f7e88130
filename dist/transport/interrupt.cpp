#include <atomic>

#include <stridemesh/dist/transport/interrupt.h>

namespace stridemesh::detail {
namespace {

std::atomic<InterruptCheck> interrupt_check = nullptr;
thread_local bool ignores_interrupts = false;

}  // namespace

InterruptCheck set_interrupt_check(InterruptCheck check) { return interrupt_check.exchange(check); }

void poll_interrupt() {
  const InterruptCheck check = interrupt_check;
  if (check != nullptr && !ignores_interrupts) check();
}

void ignore_interrupts_on_this_thread() { ignores_interrupts = true; }

}  // namespace stridemesh::detail
