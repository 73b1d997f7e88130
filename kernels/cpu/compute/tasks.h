#pragma once

#include <cstdint>

namespace stridemesh::detail::cpu {

/// Calls `run(task, thread)` for each task below `count`. Each thread takes a range of them. One
/// thread needs no parallel region, which would cost more than a small kernel.
template <class Run>
void for_each_task(std::int64_t count, int threads, const Run& run) {
  const auto run_share = [&](int thread) {
    const std::int64_t end = count * (thread + 1) / threads;
    for (std::int64_t task = count * thread / threads; task < end; ++task) run(task, thread);
  };
  if (threads == 1) return run_share(0);
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) run_share(thread);
}

}  // namespace stridemesh::detail::cpu
