#pragma once

#include <stridemesh/kernels/checksum.h>
#include <stridemesh/kernels/cuda/copy.h>

namespace stridemesh::detail::cuda {

/// Adds the terms of `bytes` bytes to `sum`, with one atomic add for each block.
struct ChecksumKernel {
  static constexpr int kSharedBytes = kThreads * sizeof(std::uint64_t);
  /// Enough to fill any GPU several times over. Threads stride over the rest.
  static constexpr std::int64_t kMostBlocks = 4096;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    std::uint64_t total = 0;
    const std::int64_t word = std::int64_t{thread.block} * kThreads + thread.index;
    for (std::int64_t first = word * kWordBytes - misalignment(in); first < bytes;
         first += blocks * kThreads * kWordBytes) {
      const auto values = load<Pack<std::uint8_t, kWordBytes>>(in + first);
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kWordBytes; ++i) {
        if (first + i >= 0 && first + i < bytes) total += checksum_term(first + i, values.lane[i]);
      }
    }
    store(thread.shared + thread.index * sizeof(total), total);
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    if (thread.index != 0) return;
    std::uint64_t total = 0;
    for (int i = 0; i < kThreads; ++i) {
      total += load<std::uint64_t>(thread.shared + i * sizeof(total));
    }
    atomic_add(sum, total);
  }

  const std::byte* in;
  std::int64_t bytes;
  std::byte* sum;
  std::int64_t blocks;
};

template <class Launcher>
void launch_checksum(const DenseTensor& in, const DenseTensor& sum, Launcher& launch) {
  launch_fill(sum, Scalar(std::uint64_t{0}), launch);
  if (in.numel() == 0) return;
  const std::int64_t blocks =
      std::min(ceil_div(in.nbytes(), std::int64_t{kItemsPerBlock} * kWordBytes),
               ChecksumKernel::kMostBlocks);
  launch(ChecksumKernel{in.raw_data(), in.nbytes(), sum.raw_data(), blocks});
}

}  // namespace stridemesh::detail::cuda
