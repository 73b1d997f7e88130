#pragma once

// What a schedule keeps for its stages on a GPU, whose tables hold addresses.

#include <memory>
#include <string_view>
#include <vector>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/execute/stage.h>

namespace stridemesh::detail {

class PeerReads;

class GpuSchedule {
 public:
  explicit GpuSchedule(ContextState& state);
  ~GpuSchedule();

  // What these are given must outlive it.
  void add_tensor(const DenseTensor& tensor);
  void add_stage(const Stage& stage, StageRunner& runner, const Storage& staging);

  /// Uploads the tables now, and lets ranks read each other's memory if all of them can. All ranks
  /// call it together. `communicates` is whether any has flows.
  void make_lasting(std::string_view op, bool communicates);

  bool is_captured() const;
  /// Throws unless a graph could replay a run.
  void check_capturable(std::string_view op) const;

  /// Follows storages that have moved. All ranks of a lasting schedule call it together.
  void begin_run(std::string_view op, const Wire* wire);
  /// Runs the stage, if in this run the ranks read each other's memory.
  bool run_directly(std::string_view op, const Wire* wire, const Stage& stage);

 private:
  struct Tracked {
    const Storage* storage;
    const std::byte* address;  ///< In the tables.
  };
  struct Bound {
    const Stage* stage;
    StageRunner* runner;
    const Storage* staging;
  };

  bool uses_gpu() const;
  bool has_moved() const;
  void bind();

  ContextState& state_;
  Device device_;
  std::vector<Tracked> storages_;
  std::vector<Bound> stages_;
  bool is_bound_ = false;
  std::vector<void*> streams_;  // That the pool knows to use the storages.
  std::unique_ptr<PeerReads> peer_reads_;
  bool reads_peers_ = false;  // In this run.
};

}  // namespace stridemesh::detail
