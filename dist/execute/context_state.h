#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/plan/hosts.h>
#include <stridemesh/dist/transport/communicator.h>

namespace stridemesh::detail {

class Background;
class PlanCache;
class StepLog;
class Supervisor;
struct MoveSpec;
struct Plan;
struct Traffic;
struct Wire;

/// All that one rank keeps between ops. The communicator and the counters are shared with work in
/// the background, so their accessors first wait for it: that also keeps messages in program order.
class ContextState {
 public:
  ContextState(std::unique_ptr<Communicator> communicator, Device shard_device,
               const ContextOptions& own_options);
  ~ContextState();

  Communicator& comm();
  Stats& stats();
  Wire wire();

  /// This rank's device of a type: the context's, or else the first.
  Device own_device(DeviceType type) const { return type == device.type ? device : Device{type}; }

  std::string comm_name() const;
  bool offers(Collective kind, DeviceType type, DType dtype, ReduceOp reduce) const;
  bool allows_background() const;
  /// The communicator, without the wait for work in the background.
  Supervisor& supervisor() { return *comm_; }

  std::shared_future<void> run_in_background(std::function<void(const Wire&)> job);
  /// Waits for a job. An interrupt ends all jobs and breaks the context.
  void await(const std::shared_future<void>& job);
  /// The stream on which background work runs.
  void* side_stream(Device on);

  std::shared_ptr<const Plan> plan_for(const MoveSpec& spec);
  int mesh_id(const Dims& shape, const std::vector<int>& ranks);
  StepLog& steps() { return *steps_; }

  const int rank;
  const int world_size;
  const Device device;
  const ContextOptions options;
  const Hosts hosts;
  std::atomic<int> no_communication_depth = 0;
  /// Whether a Transfer may read the peers' GPUs. It is equal on all ranks.
  bool reads_peer_gpus = options.direct_copies;
  /// Whether the communicator moves many messages in one system call. It is equal on all ranks.
  bool gathers_messages = false;
  /// If set, moves are tallied here and not run.
  std::unique_ptr<std::vector<Traffic>> dry_run;
  /// What save_async() keeps between calls. Its destructor waits for a save in flight.
  std::shared_ptr<void> saves;

 private:
  std::unique_ptr<Supervisor> comm_;
  Stats stats_;
  std::unique_ptr<StepLog> steps_;
  ForkSafe<> tables_mutex_;  // For the next three.
  std::unique_ptr<PlanCache> plans_;
  std::map<std::pair<Dims, std::vector<int>>, int> mesh_ids_;
  std::map<std::pair<DeviceType, int>, std::shared_ptr<void>> side_streams_;
  std::unique_ptr<Background> background_;  // Last, so that its jobs end before the rest does.
};

/// Checks the options. It does not communicate.
Context make_context(std::unique_ptr<Communicator> communicator, Device device,
                     ContextOptions options);

}  // namespace stridemesh::detail
