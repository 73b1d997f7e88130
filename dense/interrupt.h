#pragma once

// Lets a host program, such as Python on Ctrl-C, end a wait for other ranks or a long kernel.

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>

namespace stridemesh::detail {

using InterruptCheck = void (*)();

/// From now on, a thread that waits for other ranks, for a handle or in run_threads() calls `check`
/// every 20 ms. What it throws ends the wait, breaks the context and reaches the caller of the op.
/// A long CPU kernel calls it too. The library's own threads never do. It holds for the process;
/// null removes it. Returns the check that it replaces.
InterruptCheck set_interrupt_check(InterruptCheck check);

/// A long wait calls this.
void poll_interrupt();

/// Marks this thread as one of the library's own.
void ignore_interrupts_on_this_thread();

/// This thread's long kernels throw once `flag` is set. It must outlive the thread.
void end_kernels_on(const std::atomic<bool>& flag);

/// The interrupt of one kernel. An exception must not leave a parallel region, so it waits here.
class Interruption {
 public:
  /// Each thread asks between two steps. The one that made this polls, four times a second.
  bool is_due();
  /// The same without a poll.
  bool has_come() const { return has_come_.load(std::memory_order_relaxed); }
  /// For when all threads have stopped.
  void rethrow() const {
    if (has_come()) std::rethrow_exception(cause_);
  }

 private:
  std::thread::id caller_ = std::this_thread::get_id();
  std::int64_t next_poll_ = 0;  // In milliseconds.
  std::atomic<bool> has_come_ = false;
  std::exception_ptr cause_;
};

}  // namespace stridemesh::detail
