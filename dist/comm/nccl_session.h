#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include <nccl.h>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/device_backend.h>

namespace stridemesh::detail {

/// One rank's NCCL communicators, and the one stream that gives all their work a single order.
///
/// NCCL has no timeout, and its kernels spin for ever once a peer is gone. So the communicators are
/// non-blocking, and a thread watches the queued work. On an error or at the timeout it aborts them
/// all, which ends the kernels. From then on every call throws that CommError.
class NcclSession {
 public:
  using Ranks = std::vector<int>;
  using Calls = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;

  NcclSession(Device device, std::chrono::duration<double> timeout);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  /// Lets queued work finish first.
  ~NcclSession();

  bool has_group(const Ranks& ranks);
  /// Makes the communicator of `ranks`, in which this rank is number `position`. They all call it.
  void join_group(std::string_view op, const Ranks& ranks, int position, const ncclUniqueId& id);

  /// Makes the communicator of `ranks` as a copy of the program's own `parent`, which stays its
  /// own.
  void copy_group(const Ranks& ranks, int position, ncclComm_t parent);

  /// Queues `calls` as one NCCL group, behind the work on the current stream, and returns the event
  /// of their end. `peers` are named in errors.
  Handle enqueue(std::string_view op, const Ranks& group, Ranks peers, const Calls& calls);

  void throw_if_failed();
  /// Aborts the communicators for a failure elsewhere.
  void abandon(const std::string& cause);

 private:
  using Clock = std::chrono::steady_clock;

  struct Operation {
    std::string op;
    Ranks peers;
    Clock::time_point start = Clock::now();
    Handle end = nullptr;
  };

  // These need the mutex.
  void settle(const Operation& operation, ncclComm_t comm, ncclResult_t result);
  void pause(const Operation& operation, Clock::time_point& next_poll);
  void inspect_queue();
  void abort(const Operation& operation, const std::string& cause);
  void abort_with(const std::string& message);
  void abort_for_caller(std::string_view op, std::string_view cause);
  void abort_if_late(const Operation& operation);
  void rethrow_failure();

  void watch();

  int index_;
  std::chrono::duration<double> timeout_;
  DeviceBackend& backend_;
  Handle stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Ranks, ncclComm_t> groups_;
  std::deque<Operation> queue_;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::thread watchdog_;
};

}  // namespace stridemesh::detail
