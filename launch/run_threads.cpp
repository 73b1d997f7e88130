#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include <omp.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/transport/host_staged.h>
#include <stridemesh/dist/transport/thread_communicator.h>
#include <stridemesh/launch/run_threads.h>

namespace stridemesh::detail {

void run_on_threads(int ranks, const std::function<void(const Context&)>& body,
                    const ThreadOptions& options, const CommunicatorWrapper& wrap) {
  if (ranks < 1) fail<ValueError>("run_threads", "there must be at least 1 rank, not ", ranks);
  if (!options.hosts.empty() && std::ssize(options.hosts) != ranks) {
    fail<ValueError>("run_threads", "got ", options.hosts.size(), " host names for ", ranks,
                     " ranks");
  }
  backend_of("run_threads", options.device);
  const ThreadGroup group(options.hosts.empty() ? std::vector<std::string>(ranks) : options.hosts,
                          options.context.timeout);

  // The error is kept before the others wake, so that the errors it causes never come first.
  std::mutex mutex;
  std::exception_ptr first_error;
  const auto keep_error = [&](const std::string& cause) {
    const std::lock_guard lock(mutex);
    if (!first_error) first_error = std::current_exception();
    group.abort(cause);
  };

  int ended = 0;
  std::atomic<bool> is_interrupted = false;
  std::condition_variable all_ended;
  const int kernel_threads = std::max(1, omp_get_max_threads() / ranks);
  const auto run_rank = [&](int rank) {
    try {
      traced_rank() = rank;
      end_kernels_on(is_interrupted);
      omp_set_num_threads(kernel_threads);
      std::unique_ptr<Communicator> communicator = group.communicator(rank);
      if (wrap) communicator = wrap(std::move(communicator));
      const Context context =
          make_context(with_host_staging(std::move(communicator)), options.device, options.context);
      body(context);
      context.state().comm();  // A handle that the body returned may still be at work.
    } catch (...) {
      keep_error(concat("rank ", rank, " has failed"));
    }
    group.finish(rank);
    const std::lock_guard lock(mutex);
    if (++ended == ranks) all_ended.notify_one();
  };

  std::vector<std::thread> threads;
  try {
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
    std::unique_lock lock(mutex);
    while (!all_ended.wait_for(lock, kWaitSlice, [&] { return ended == ranks; })) {
      lock.unlock();
      poll_interrupt();
      lock.lock();
    }
  } catch (...) {
    keep_error(std::ssize(threads) < ranks ? concat("rank ", threads.size(), " could not start")
                                           : "run_threads was interrupted");
    is_interrupted = true;
  }
  for (std::thread& thread : threads) thread.join();
  flush_trace();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace stridemesh::detail
