#include "emulator/simulator.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace stridemesh::test {
namespace {

using detail::cuda::kThreads;
using detail::cuda::kWordBytes;

thread_local Simulator* running = nullptr;

void require(bool holds, const char* broken_rule) {
  if (!holds) throw std::logic_error(broken_rule);
}

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

}  // namespace

Simulator::Simulator(std::span<const DenseTensor> tensors, std::size_t outputs)
    : outputs_(outputs), shared_accesses_(kThreads) {
  for (const DenseTensor& x : tensors) {
    if (!x.has_storage()) continue;
    const auto [begin, end] = detail::DenseAccess::geometry(x).reach("Simulator");
    const std::int64_t size = element_size(x.dtype());
    const std::uintptr_t base = number_of(x.storage().data());
    spans_.push_back({base + begin * size, base + end * size});
  }
}

Storage Simulator::scratch(std::int64_t bytes) {
  const Storage& block = scratch_.emplace_back(Storage::allocate(bytes));
  std::fill_n(block.data(), bytes, std::byte{0xCD});
  spans_.insert(spans_.begin(), {number_of(block.data()), number_of(block.data() + bytes)});
  ++outputs_;
  return block;
}

void Simulator::launch(std::int64_t blocks, int shared_bytes, const Phase& run,
                       const Phase& finish) {
  require(blocks > 0 && blocks <= INT32_MAX, "the grid is empty or too large");
  require(shared_bytes <= 48 << 10, "too much shared memory");
  running = this;
  ++tally.launches;
  // Blocks have no order on a GPU. Going backwards exposes one that overwrites a later one's work.
  for (std::int64_t block = blocks - 1; block >= 0; --block) {
    shared_.assign(detail::ceil_div(shared_bytes, kWordBytes), {{~0U, ~0U, ~0U, ~0U}});
    run_phase(block, run);
    if (finish) run_phase(block, finish);
  }
  running = nullptr;
}

void Simulator::run_phase(std::uint32_t block, const Phase& phase) {
  for (thread_ = 0; thread_ < kThreads; ++thread_) {
    phase({block, thread_, reinterpret_cast<std::byte*>(shared_.data())});
  }
  if (count_conflicts) tally_conflicts();
}

std::byte* Simulator::observe(const std::byte* address, std::size_t bytes, std::size_t alignment,
                              bool is_store) {
  const std::uintptr_t begin = number_of(address);
  const std::uintptr_t end = begin + bytes;
  require((begin & (alignment - 1)) == 0, "a misaligned access");
  const std::uintptr_t shared = number_of(shared_.data());
  if (begin >= shared && end <= shared + shared_.size() * kWordBytes) {
    if (count_conflicts) shared_accesses_[thread_].push_back({begin - shared, end - shared});
    return const_cast<std::byte*>(address);
  }
  const auto size = static_cast<std::int64_t>(bytes);
  tally.bytes += size;
  if (is_store) tally.stored_bytes += size;
  if (alignment == kWordBytes) tally.word_bytes += size;
  return reach_global(address, bytes, is_store);
}

std::byte* Simulator::reach_global(const std::byte* address, std::size_t bytes, bool is_store) {
  const std::uintptr_t begin = number_of(address);
  const std::uintptr_t end = begin + bytes;
  if (is_store) {
    const auto holds = [&](const Span& span) { return begin >= span.begin && end <= span.end; };
    const std::span outputs(spans_.data(), outputs_);
    require(std::any_of(outputs.begin(), outputs.end(), holds), "a store outside the outputs");
  } else {
    const auto meets = [&](const Span& span) { return begin < span.end && end > span.begin; };
    require(std::any_of(spans_.begin(), spans_.end(), meets), "a load outside the tensors");
  }
  return const_cast<std::byte*>(address);
}

// One pass serves 32 banks of 4 bytes, for a warp, or for as many of its threads as 128 bytes hold.
// The n-th accesses of the threads are taken for one instruction, as they are in full tiles.
void Simulator::tally_conflicts() {
  constexpr std::size_t kBanks = 32;
  for (std::size_t warp = 0; warp < kThreads; warp += kBanks) {
    for (std::size_t n = 0; n < shared_accesses_[warp].size(); ++n) {
      const Span lead = shared_accesses_[warp][n];
      const std::size_t together = std::min(kBanks, 4 * kBanks / (lead.end - lead.begin));
      for (std::size_t first = warp; first < warp + kBanks; first += together) {
        // Threads that want the same cell, one after the other, are served together.
        std::array<std::uintptr_t, kBanks> last_cell{};
        std::array<int, kBanks> queued{};
        for (std::size_t thread = first; thread < first + together; ++thread) {
          if (n >= shared_accesses_[thread].size()) continue;
          const Span access = shared_accesses_[thread][n];
          for (auto cell = access.begin / 4; 4 * cell < access.end; ++cell) {
            if (queued[cell % kBanks] == 0 || last_cell[cell % kBanks] != cell)
              ++queued[cell % kBanks];
            last_cell[cell % kBanks] = cell;
          }
        }
        const int passes = *std::max_element(queued.begin(), queued.end());
        tally.shared_passes += passes;
        tally.fewest_shared_passes += std::min(passes, 1);
      }
    }
  }
  for (std::vector<Span>& accesses : shared_accesses_) accesses.clear();
}

}  // namespace stridemesh::test

std::byte* stridemesh::detail::cuda::observe_access(const std::byte* address, std::size_t bytes,
                                                    std::size_t alignment, bool is_store) {
  return test::running == nullptr ? const_cast<std::byte*>(address)
                                  : test::running->observe(address, bytes, alignment, is_store);
}
