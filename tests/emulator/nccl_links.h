#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace stridemesh::test::emulator {

/// One rank's end of the links between the members of an NCCL communicator. They lie in shared
/// memory, so members can be threads or processes.
class Links {
 public:
  struct Transfer {
    int peer;
    bool is_send;
    std::span<std::byte> bytes;
  };

  /// The steps that each member takes once.
  enum Step : std::uint8_t { joined, finalized, freed, step_count };

  /// `gpu` tells apart the GPUs of all hosts.
  Links(std::string own_name, int own_rank, int members, std::uint64_t gpu);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  /// Taking a step again does nothing.
  void take(Step step);
  bool all_have_taken(Step step) const;
  bool has_duplicate_gpu() const;

  /// An NCCL kernel. A send lasts until it has been received, and nothing times out. An abort ends
  /// it, and the peers' halves of its transfers end as if all were well, with stale bytes.
  void run(const std::vector<Transfer>& transfers);
  void abort();

  const std::string name;
  const int rank;
  const int size;

 private:
  struct Channel;
  struct Shared;
  struct Progress;

  bool advance(Progress& progress);
  void ring(int member);

  Shared* shared_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace stridemesh::test::emulator
