#pragma once

#include <cstdint>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dense/interrupt.h>

namespace stridemesh::detail::cpu {

/// Calls `run(task, thread)` for each task below `count`. Each thread takes a range of them. One
/// thread needs no parallel region, which would cost more than a small kernel. An interrupt is
/// thrown between two tasks; a long task asks `interruption` itself, and returns early.
template <class Run>
void for_each_task(std::int64_t count, int threads, Interruption& interruption, const Run& run) {
  // The calling thread polls, so it gets the longest range.
  const auto run_share = [&](int thread) {
    const std::int64_t end = ceil_div(count * (thread + 1), threads);
    for (std::int64_t task = ceil_div(count * thread, threads); task < end;) {
      run(task, thread);
      if (++task < end && interruption.is_due()) return;
    }
  };
  if (threads == 1) {
    run_share(0);
  } else {
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; ++thread) run_share(thread);
  }
  interruption.rethrow();
}

template <class Run>
void for_each_task(std::int64_t count, int threads, const Run& run) {
  Interruption interruption;
  for_each_task(count, threads, interruption, run);
}

}  // namespace stridemesh::detail::cpu
