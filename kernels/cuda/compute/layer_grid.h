#pragma once

// How the threads of a fused layer share its rows. The dtypes are arguments and not template
// parameters: all threads take the same branch, and the kernels wait for memory anyway.

#include <bit>
#include <cmath>

#include <stridemesh/kernels/cuda/compute/numbers.h>
#include <stridemesh/kernels/cuda/index_keys.h>
#include <stridemesh/kernels/cuda/packs.h>
#include <stridemesh/kernels/layers.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

inline constexpr int kSpanLanes = 8;

/// Up to kSpanLanes neighbours in a row.
struct RowSpan {
  STRIDEMESH_THREAD_CODE RowSpan(std::int64_t own_row, std::int64_t column, std::int64_t width)
      : row(own_row),
        first(column),
        lanes(static_cast<int>(lesser<std::int64_t>(width - column, kSpanLanes))) {}

  std::int64_t row;
  std::int64_t first;
  int lanes;
};

struct SpanValues {
  STRIDEMESH_THREAD_CODE float& operator[](int i) { return lane[i]; }
  STRIDEMESH_THREAD_CODE float operator[](int i) const { return lane[i]; }

  float lane[kSpanLanes];
};

/// Calls step(i) for every lane, so that SpanValues stay in registers.
template <class Step>
STRIDEMESH_THREAD_CODE void for_each_lane(const Step& step) {
  STRIDEMESH_UNROLLED
  for (int i = 0; i < kSpanLanes; ++i) step(i);
}

template <class T>
STRIDEMESH_THREAD_CODE T load_item(const T* list, std::int64_t i) {
  return load<T>(reinterpret_cast<const std::byte*>(list + i));
}

template <class T>
STRIDEMESH_THREAD_CODE void store_item(T* list, std::int64_t i, T value) {
  store(reinterpret_cast<std::byte*>(list + i), value);
}

/// It is 0 past the row's end, and `missing` everywhere for an operand that is left out.
STRIDEMESH_THREAD_CODE SpanValues load_span(const layers::FloatRows& rows, const RowSpan& at,
                                            float missing = 0) {
  SpanValues x{};
  const std::byte* const row = rows.data + at.row * rows.stride;
  if (rows.data == nullptr) {
    for_each_lane([&](int i) { x[i] = missing; });
  } else if (rows.dtype == DType::float32) {
    const std::byte* const from = row + at.first * 4;
    const auto low = load_lanes<float, 4>(from, 4, lesser(at.lanes, 4));
    const auto high = load_lanes<float, 4>(from + 16, 4, at.lanes - 4);
    for_each_lane([&](int i) { x[i] = same_bits<Pack<float, 4>>(i < 4 ? low : high).lane[i % 4]; });
  } else {
    const auto bits = same_bits<Pack<std::uint16_t, kSpanLanes>>(
        load_lanes<std::uint16_t, kSpanLanes>(row + at.first * 2, 2, at.lanes));
    if (rows.dtype == DType::float16) {
      for_each_lane([&](int i) { x[i] = widened(same_bits<Float16>(bits.lane[i])); });
    } else {
      for_each_lane([&](int i) { x[i] = widened(same_bits<BFloat16>(bits.lane[i])); });
    }
  }
  return x;
}

STRIDEMESH_THREAD_CODE void store_span(const layers::FloatRows& rows, const RowSpan& at,
                                       const SpanValues& x) {
  std::byte* const row = rows.data + at.row * rows.stride;
  if (rows.dtype == DType::float32) {
    std::byte* const to = row + at.first * 4;
    store_lanes(to, 4, lesser(at.lanes, 4), Pack<float, 4>{{x[0], x[1], x[2], x[3]}});
    return store_lanes(to + 16, 4, at.lanes - 4, Pack<float, 4>{{x[4], x[5], x[6], x[7]}});
  }
  Pack<std::uint16_t, kSpanLanes> bits;
  if (rows.dtype == DType::float16) {
    for_each_lane([&](int i) { bits.lane[i] = rounded<Float16>(x[i]).bits; });
  } else {
    for_each_lane([&](int i) { bits.lane[i] = rounded<BFloat16>(x[i]).bits; });
  }
  store_lanes(row + at.first * 2, 2, at.lanes, bits);
}

/// A thread for each span, which calls `step(span)`.
template <class Step>
struct SpanStep {
  STRIDEMESH_THREAD_CODE void operator()(std::int64_t i) const {
    const std::int64_t span = spans.take(i);
    step(RowSpan(i, span * kSpanLanes, width));
  }

  Step step;
  std::int64_t width;
  WideDivisor spans;
};

template <class Step, class Launcher>
void launch_spans(const layers::Extent& extent, const Step& step, Launcher& launch) {
  const std::int64_t spans = ceil_div(extent.width, kSpanLanes);
  launch_for_each(extent.rows * spans, SpanStep<Step>{step, extent.width, WideDivisor(spans)},
                  launch);
}

/// The threads of a row, its ways, each fold some of its spans. After the barrier each merges the
/// totals of all ways, in one order, and goes over its spans again while they are in the cache.
///
/// A Layer has a `job`, a Total, fold(span), merge(a, b), conclude(row, total, is_first_way), and
/// write(span, what conclude() gave).
template <class Layer>
struct RowLayerKernel {
  using Total = typename Layer::Total;
  static constexpr int kSharedBytes = kThreads * sizeof(Total);

  explicit RowLayerKernel(const Layer& own_layer) : layer(own_layer) {
    // Every way merges all the others, so a row has no more ways than each has elements.
    const auto width = static_cast<std::uint64_t>(layer.job.width);
    const int for_merging = std::clamp(static_cast<int>(std::bit_width(width) - 1) / 2, 5, 8);
    const auto spans = static_cast<std::uint64_t>(ceil_div(layer.job.width, kSpanLanes));
    way_bits = std::min(for_merging, static_cast<int>(std::bit_width(spans) - 1));
    blocks = ceil_div(layer.job.rows, kThreads >> way_bits);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::int64_t row = row_of(thread);
    if (row >= layer.job.rows) return;
    std::int64_t column = way_of(thread) * kSpanLanes;
    Total total = layer.fold({row, column, layer.job.width});
    STRIDEMESH_ROLLED
    while ((column += kSpanLanes << way_bits) < layer.job.width) {
      total = layer.merge(total, layer.fold({row, column, layer.job.width}));
    }
    store(thread.shared + thread.index * sizeof(Total), total);
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    const std::int64_t row = row_of(thread);
    if (row >= layer.job.rows) return;
    const std::byte* const totals = thread.shared + (thread.index - way_of(thread)) * sizeof(Total);
    auto total = load<Total>(totals);
    STRIDEMESH_ROLLED
    for (int way = 1; way < 1 << way_bits; ++way) {
      total = layer.merge(total, load<Total>(totals + way * sizeof(Total)));
    }
    const auto result = layer.conclude(row, total, way_of(thread) == 0);
    STRIDEMESH_ROLLED
    for (std::int64_t column = way_of(thread) * kSpanLanes; column < layer.job.width;
         column += kSpanLanes << way_bits) {
      layer.write({row, column, layer.job.width}, result);
    }
  }

  Layer layer;
  int way_bits = 0;
  std::int64_t blocks = 0;

 private:
  STRIDEMESH_THREAD_CODE std::int64_t row_of(const Thread& thread) const {
    return (std::int64_t{thread.block} * kThreads + thread.index) >> way_bits;
  }
  STRIDEMESH_THREAD_CODE std::int64_t way_of(const Thread& thread) const {
    return thread.index & ((1U << way_bits) - 1);
  }
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
