// The library's own .cu files, built for the host.

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include <stridemesh/kernels/cuda/compute/attention.cu>
#include <stridemesh/kernels/cuda/compute/elementwise.cu>
#include <stridemesh/kernels/cuda/compute/kernels.cu>
#include <stridemesh/kernels/cuda/compute/layers.cu>
#include <stridemesh/kernels/cuda/compute/math.cu>
#include <stridemesh/kernels/cuda/index.cu>
#include <stridemesh/kernels/cuda/kernels.cu>

#include "emulator/emulator.h"

namespace stridemesh::test::emulator {
namespace {

/// A kernel may reach any allocation of its device, and read those of peers that it has access to.
class DeviceGrid final : public Simulator {
 public:
  explicit DeviceGrid(int device) : Simulator({}, 0), device_(device) {}

 private:
  std::byte* reach_global(const std::byte* address, std::size_t bytes, bool is_store) override {
    auto found = std::ranges::find_if(seen_, [&](const Allocation& block) {
      return block.holds(address, bytes) && !block.is_freed;
    });
    if (found == seen_.end()) {
      const Allocation block = find_allocation(device_, address, bytes, is_store);
      if (block.is_freed) return &block.host[address - block.begin];
      found = seen_.insert(found, block);
    }
    return &found->host[address - found->begin];
  }

  int device_;
  std::vector<Allocation> seen_;
};

}  // namespace

void launch_on_device(cudaStream_t stream, std::function<void(Simulator&)> kernel) {
  ++calls_of_this_thread().launches;
  if (is_dry()) return;
  enqueue(stream, [device = current_device(), kernel = std::move(kernel)] {
    DeviceGrid grid(device);
    kernel(grid);
  });
}

}  // namespace stridemesh::test::emulator

cudaError_t cub::DeviceRadixSort::SortPairs(void* workspace, std::size_t& workspace_bytes,
                                            const std::uint64_t* keys, std::uint64_t* sorted_keys,
                                            const std::uint64_t* values,
                                            std::uint64_t* sorted_values, std::int64_t count,
                                            int first_bit, int end_bit, cudaStream_t stream) {
  namespace emulator = stridemesh::test::emulator;
  emulator::require(first_bit == 0 && end_bit < 64, "the sort's bits are not modelled");
  const std::size_t bytes = count * sizeof(std::uint64_t);
  if (workspace == nullptr) workspace_bytes = bytes;
  if (workspace == nullptr || count == 0) return cudaSuccess;
  emulator::enqueue(stream, [=, device = emulator::current_device()] {
    const auto words = [&](const void* address, bool is_store) {
      return reinterpret_cast<std::uint64_t*>(emulator::on_host(device, address, bytes, is_store));
    };
    const std::span order(words(workspace, true), count);
    const std::uint64_t mask = (std::uint64_t{1} << end_bit) - 1;
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&, key = words(keys, false)](auto i) { return key[i] & mask; });
    for (const auto& [in, out] : {std::pair{keys, sorted_keys}, std::pair{values, sorted_values}}) {
      std::ranges::transform(order, words(out, true),
                             [from = words(in, false)](auto i) { return from[i]; });
    }
  });
  return cudaSuccess;
}
