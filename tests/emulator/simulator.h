#pragma once

// Runs the CUDA kernels' own code on the host, thread by thread, and watches every access. It needs
// no CUDA. The emulated runtime runs its launches on it, and the kernels' tests call it directly.

#include <functional>
#include <span>
#include <vector>

#include <stridemesh/kernels/cuda/indexing.h>

namespace stridemesh::test {

/// A launcher for kernels/cuda. It throws on an access that is misaligned, that leaves shared
/// memory, that writes outside the outputs' spans or reads outside the words of the tensors' spans,
/// and on a grid that CUDA would refuse.
class Simulator {
 public:
  struct Tally {
    std::int64_t launches = 0;
    std::int64_t bytes = 0;       ///< Of global memory, loaded and stored.
    std::int64_t word_bytes = 0;  ///< The part that moved 16 bytes at a time.
    std::int64_t stored_bytes = 0;
    /// With `count_conflicts`: the passes that warps take over shared memory, and the fewest that
    /// they would take with no two threads on one bank.
    std::int64_t shared_passes = 0;
    std::int64_t fewest_shared_passes = 0;
  };

  /// The first tensors are the outputs.
  explicit Simulator(std::span<const DenseTensor> tensors, std::size_t outputs = 1);
  virtual ~Simulator() = default;

  /// Rubbish that kernels may write to.
  Storage scratch(std::int64_t bytes);

  template <class Body>
  void operator()(const Body& body) {
    Phase finish;
    if constexpr (Body::kSharedBytes > 0) finish = [&](const Thread& self) { body.finish(self); };
    launch(
        body.blocks, Body::kSharedBytes, [&](const Thread& self) { body.run(self); }, finish);
  }

  /// Returns where the host finds the bytes.
  std::byte* observe(const std::byte* address, std::size_t bytes, std::size_t alignment,
                     bool is_store);

  std::int64_t max_elements = detail::cuda::kMaxElementsPerLaunch;
  bool count_conflicts = false;
  Tally tally;

 private:
  using Thread = detail::cuda::Thread;
  using Phase = std::function<void(const Thread&)>;

  struct Span {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  void launch(std::int64_t blocks, int shared_bytes, const Phase& run, const Phase& finish);
  virtual std::byte* reach_global(const std::byte* address, std::size_t bytes, bool is_store);
  void run_phase(std::uint32_t block, const Phase& phase);
  void tally_conflicts();

  std::vector<Span> spans_;
  std::size_t outputs_;
  std::vector<Storage> scratch_;
  std::vector<detail::cuda::Word> shared_;
  std::uint32_t thread_ = 0;
  std::vector<std::vector<Span>> shared_accesses_;  // Of each thread, in this phase.
};

}  // namespace stridemesh::test
