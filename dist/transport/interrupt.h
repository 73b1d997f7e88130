#pragma once

// Lets a host program, such as Python on Ctrl-C, end a wait for other ranks.

namespace stridemesh::detail {

using InterruptCheck = void (*)();

/// From now on, a thread that waits for other ranks, for a handle or in run_threads() calls `check`
/// every 20 ms. What it throws ends the wait, breaks the context and reaches the caller of the op.
/// The library's own threads never call it. It holds for the process; null removes it. Returns the
/// check that it replaces.
InterruptCheck set_interrupt_check(InterruptCheck check);

/// A long wait calls this.
void poll_interrupt();

/// Marks this thread as one of the library's own.
void ignore_interrupts_on_this_thread();

}  // namespace stridemesh::detail
