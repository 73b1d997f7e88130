#pragma once

// The kernels that make keys and read masks. kernels/index_ops.h says what they do.

#include <stridemesh/kernels/cuda/indexing.h>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail::cuda {

/// A contiguous int64 tensor.
struct List {
  List() = default;
  explicit List(const DenseTensor& x) : data(x.raw_data()), size(x.numel()) {}

  STRIDEMESH_THREAD_CODE std::int64_t operator[](std::int64_t i) const {
    return load<std::int64_t>(data + i * 8);
  }
  STRIDEMESH_THREAD_CODE void set(std::int64_t i, std::int64_t value) const {
    store(data + i * 8, value);
  }

  std::byte* data = nullptr;
  std::int64_t size = 0;
};

/// Calls `step(i)` for each i below `count`.
template <class Step>
struct ForEachKernel {
  static constexpr int kSharedBytes = 0;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::int64_t i = std::int64_t{thread.block} * kThreads + thread.index;
    if (i < count) step(i);
  }

  Step step;
  std::int64_t count;
  std::int64_t blocks;
};

template <class Step, class Launcher>
void launch_for_each(std::int64_t count, const Step& step, Launcher& launch) {
  if (count > 0) launch(ForEachKernel<Step>{step, count, ceil_div(count, kThreads)});
}

struct ExtendKey {
  STRIDEMESH_THREAD_CODE void operator()(std::int64_t i) const {
    const std::int64_t key = extend_key(keys[i], ids[i], size, lowest);
    keys.set(i, key);
    if (key < 0) keys.set(ids.size, 1);  // Threads race, but all store the same value.
  }

  List keys;
  List ids;
  std::int64_t size;
  std::int64_t lowest;
};

struct TakeDigit {
  STRIDEMESH_THREAD_CODE void operator()(std::int64_t i) const {
    digits.set(i, keys[i] / unit % size);
  }

  List digits;
  List keys;
  std::int64_t unit;
  std::int64_t size;
};

/// A block takes one tile of the mask, and each thread some neighbouring elements of it. Without
/// `starts` it writes the tile's count, and with them its positions.
struct MaskKernel {
  static constexpr int kPerThread = kMaskTile / kThreads;
  static constexpr int kSharedBytes = kThreads * sizeof(std::uint32_t);

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    std::uint32_t count = 0;
    for (int k = 0; k < kPerThread; ++k) count += is_set(first_of(thread) + k) ? 1 : 0;
    store(thread.shared + thread.index * sizeof(count), count);
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    if (starts.data == nullptr) {
      if (thread.index == 0) out.set(thread.block, count_before(thread, kThreads));
      return;
    }
    std::int64_t found = starts[thread.block] + count_before(thread, thread.index);
    for (int k = 0; k < kPerThread; ++k) {
      if (is_set(first_of(thread) + k)) out.set(found++, first_of(thread) + k);
    }
  }

  STRIDEMESH_THREAD_CODE static std::int64_t first_of(const Thread& thread) {
    return thread.block * kMaskTile + thread.index * kPerThread;
  }
  STRIDEMESH_THREAD_CODE bool is_set(std::int64_t i) const {
    return i < size && load<std::uint8_t>(mask + i) != 0;
  }
  STRIDEMESH_THREAD_CODE static std::uint32_t count_before(const Thread& thread,
                                                           std::uint32_t end) {
    std::uint32_t count = 0;
    for (std::uint32_t t = 0; t < end; ++t) {
      count += load<std::uint32_t>(thread.shared + t * sizeof(count));
    }
    return count;
  }

  List out;
  const std::byte* mask;
  std::int64_t size;
  List starts;
  std::int64_t blocks;
};

template <class Step, class Launcher>
void launch_on_lists(std::span<const DenseTensor> tensors, std::span<const Scalar> attributes,
                     Launcher& launch) {
  const Step step{List(tensors[0]), List(tensors[1]), attributes[0].to<std::int64_t>(),
                  attributes[1].to<std::int64_t>()};
  launch_for_each(tensors[1].numel(), step, launch);
}

/// For the tensors of mask_counts or of mask_positions.
template <class Launcher>
void launch_mask(std::span<const DenseTensor> tensors, Launcher& launch) {
  const DenseTensor& mask = tensors[1];
  if (tensors[0].numel() == 0) return;
  launch(MaskKernel{List(tensors[0]), mask.raw_data(), mask.numel(),
                    tensors.size() > 2 ? List(tensors[2]) : List(),
                    ceil_div(mask.numel(), kMaskTile)});
}

}  // namespace stridemesh::detail::cuda
