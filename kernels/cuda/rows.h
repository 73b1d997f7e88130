#pragma once

// Writes contiguous rows. Each item is one aligned word of the output, wherever the row starts, so
// only the two ends of a row take narrow stores.

#include <stridemesh/kernels/cuda/indexing.h>
#include <stridemesh/kernels/cuda/words.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

// A source gives bytes [begin, end) of the word at `position` in a row: read() starts the loads,
// and word() ends them.

struct ForwardSource {
  const std::byte* in;

  STRIDEMESH_THREAD_CODE Window read(std::int64_t row, std::int64_t position, int begin,
                                     int end) const {
    return fetch(in + row + position, begin, end);
  }
  STRIDEMESH_THREAD_CODE static Word word(const Window& window) { return window.word(); }
};

/// Needs the output aligned to its elements.
struct BackwardSource {
  const std::byte* in;
  int element_bytes;

  STRIDEMESH_THREAD_CODE Window read(std::int64_t row, std::int64_t position, int begin,
                                     int end) const {
    return fetch(in + row + (element_bytes - kWordBytes - position), kWordBytes - end,
                 kWordBytes - begin);
  }
  STRIDEMESH_THREAD_CODE Word word(const Window& window) const {
    return reversed(window.word(), element_bytes);
  }
};

struct PatternSource {
  Word pattern;

  STRIDEMESH_THREAD_CODE Window read(std::int64_t /*row*/, std::int64_t position, int /*begin*/,
                                     int /*end*/) const {
    return {pattern, pattern, static_cast<int>(position & (kWordBytes - 1))};
  }
  STRIDEMESH_THREAD_CODE static Word word(const Window& window) { return window.word(); }
};

/// Whether loop 0 writes rows that are long enough to be mostly whole words.
inline bool has_long_rows(const LoopPlan& plan) {
  const Loop& row = plan.loops[0];
  return row.strides[0] == plan.element_bytes[0] && row.size * row.strides[0] >= 2 * kWordBytes;
}

template <class Source>
struct RowKernel {
  static constexpr int kSharedBytes = 0;

  RowKernel(const LoopPlan& plan, const Source& row_source)
      : source(row_source),
        out(plan.data[0]),
        rows(plan, 1),
        row_bytes(plan.loops[0].size * plan.element_bytes[0]) {
    const std::int64_t words =
        ceil_div(row_bytes + kWordBytes - alignment_of(plan, 0, 1), kWordBytes);
    words_per_row = Divisor(words);
    blocks = ceil_div(words * rows.count(), kItemsPerBlock);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    struct Item {
      Window window;
      std::byte* target;
      int begin;
      int end;
    } items[kItemsPerThread] = {};

    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      std::uint32_t row = thread.item(k);
      const std::int64_t word = words_per_row.take(row);
      if (row >= rows.count()) continue;
      const auto offsets = rows.at(row);
      const int lead = misalignment(out + offsets.of[0]);
      const std::int64_t position = word * kWordBytes - lead;
      Item& item = items[k];
      item.target = out + offsets.of[0] + position;
      item.begin = word == 0 ? lead : 0;
      item.end = static_cast<int>(lesser<std::int64_t>(row_bytes - position, kWordBytes));
      if (item.end > 0) item.window = source.read(offsets.of[1], position, item.begin, item.end);
    }
    STRIDEMESH_UNROLLED
    for (const Item& item : items) {
      if (item.end > 0) store_part(item.target, source.word(item.window), item.begin, item.end);
    }
  }

  Source source;
  std::byte* out;
  LoopNest<2> rows;
  std::int64_t row_bytes;
  Divisor words_per_row;
  std::int64_t blocks = 0;
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
