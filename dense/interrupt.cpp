#include <ctime>
#include <utility>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>

namespace stridemesh::detail {
namespace {

/// Python's check waits for the GIL, and a kernel that is shorter than this always runs to its end.
constexpr std::int64_t kMillisecondsBetweenPolls = 250;

std::atomic<InterruptCheck> interrupt_check = nullptr;
thread_local bool ignores_interrupts = false;
thread_local const std::atomic<bool>* kernels_end = nullptr;

/// This clock costs a few nanoseconds.
std::int64_t coarse_milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

}  // namespace

InterruptCheck set_interrupt_check(InterruptCheck check) { return interrupt_check.exchange(check); }

void poll_interrupt() {
  const InterruptCheck check = interrupt_check;
  if (check != nullptr && !ignores_interrupts) check();
}

void ignore_interrupts_on_this_thread() { ignores_interrupts = true; }

void end_kernels_on(const std::atomic<bool>& flag) { kernels_end = &flag; }

bool Interruption::is_due() {
  if (has_come() || std::this_thread::get_id() != caller_) return has_come();
  const std::int64_t now = coarse_milliseconds();
  if (now < next_poll_ || std::exchange(next_poll_, now + kMillisecondsBetweenPolls) == 0) {
    return false;
  }
  try {
    poll_interrupt();
    if (kernels_end != nullptr && *kernels_end)
      fail<CommError>("run_threads", "it was interrupted");
  } catch (...) {
    cause_ = std::current_exception();
    has_come_ = true;
  }
  return has_come();
}

}  // namespace stridemesh::detail
