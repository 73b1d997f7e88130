// Sums the windows over one tile of the output at a time, in a buffer that stays in cache.

#include <algorithm>
#include <cstdlib>

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cpu/arithmetic.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/window_sums.h>

namespace stridemesh::detail::cpu {
namespace {

/// Elements that lie `stride` bytes apart.
struct StridedRun {
  std::byte* data;
  std::int64_t stride;
};

template <class T>
void add_strided_run(StridedRun sums, StridedRun terms, std::int64_t count) {
  using Sum = std::conditional_t<kIsSmallFloat<T>, float, T>;
#pragma GCC unroll 4
  for (; count > 0; --count, sums.data += sums.stride, terms.data += terms.stride) {
    store(sums.data,
          combine<ReduceOp::sum>(load<Sum>(sums.data), convert<Sum>(load<T>(terms.data))));
  }
}

template <class T>
void move_strided_run(StridedRun to, StridedRun from, std::int64_t count) {
  for (; count > 0; --count, to.data += to.stride, from.data += from.stride) {
    store(to.data, load<T>(from.data));
  }
}

class WindowSummer {
 public:
  explicit WindowSummer(const WindowSums& job)
      : job_(job),
        across_(job.others.loops[0]),
        bytes_(element_size(job.dtype)),
        sum_bytes_(element_size(accumulator_of(job.dtype))),
        add_row_(sum_bytes_ == bytes_ ? combine_rows(job.dtype, ReduceOp::sum)
                                      : simd().narrow_sums(job.dtype).middle) {
    visit_dtype(job.dtype, [&]<class T>(T /*tag*/) {
      add_strided_ = add_strided_run<T>;
      move_strided_ = move_strided_run<T>;
    });
    choose_tile();
    choose_runs();
  }

  void run() const {
    const std::int64_t tiles_along = ceil_div(job_.length, length_);
    const std::int64_t tiles_across = ceil_div(across_.size, width_);
    const std::int64_t rows = job_.others.count();
    const std::int64_t tiles = tiles_along * tiles_across * (rows / across_.size);
    const int threads = threads_for(rows * (job_.length + job_.count * job_.size) * bytes_);
    for_each_task(tiles, threads, [&](std::int64_t rest, int /*thread*/) {
      const auto take = [&](std::int64_t size) { return std::exchange(rest, rest / size) % size; };
      const std::int64_t index = take(tiles_along) * length_;
      const std::int64_t column = take(tiles_across) * width_;
      Pointers at = job_.others.data;
      step(at, across_, column);
      for (std::size_t d = 1; d < job_.others.loops.size(); ++d) {
        step(at, job_.others.loops[d], take(job_.others.loops[d].size));
      }
      alignas(kCacheLine) std::array<std::byte, kTileBytes> sums;
      sum_tile({sums.data(), at[0] + index * job_.out_stride, at[1], job_.first + index,
                job_.first + std::min(index + length_, job_.length),
                std::min(width_, across_.size - column)});
    });
  }

 private:
  static constexpr std::int64_t kTileBytes = 16 << 10;

  /// What the innermost loop walks. All three add an element's terms in the same order.
  enum class Runs : std::uint8_t { within_a_window, over_the_windows, across };

  /// The positions [begin, end) along the unfolded dim, by `width` steps of the loop across it.
  struct Tile {
    std::byte* sums;
    std::byte* out;
    std::byte* windows;
    std::int64_t begin;
    std::int64_t end;
    std::int64_t width;
  };

  /// A tile spans whole cache lines of whichever operand is densest across the unfolded dim.
  void choose_tile() {
    const std::int64_t elements = kTileBytes / sum_bytes_;
    const bool writes_densely = across_.strides[0] < std::abs(job_.out_stride);
    const bool reads_densely = std::abs(across_.strides[1]) < kCacheLine;
    std::int64_t least_width = writes_densely ? 32 : 1;
    if (across_.strides[1] == bytes_) least_width = 64;
    if (writes_densely && reads_densely) least_width = elements / 4;
    length_ = std::min(job_.length, elements / std::min(least_width, across_.size));
    width_ = std::min(across_.size, elements / length_);
  }

  /// Roughly the cycles for each element of a run.
  double cost_of(std::int64_t count, std::int64_t stride, bool sums_are_dense = true) const {
    const double strided = std::abs(stride) < kCacheLine ? 1 : 3;
    return (stride == bytes_ && sums_are_dense ? 0.15 : strided) + 16 / static_cast<double>(count);
  }

  void choose_runs() {
    const std::array costs{cost_of(std::min(job_.size, length_), job_.term_stride),
                           cost_of(std::min(job_.count, ceil_div(length_, job_.step)),
                                   job_.window_stride, job_.step == 1),
                           cost_of(width_, across_.strides[1])};
    runs_ = static_cast<Runs>(std::min_element(costs.begin(), costs.end()) - costs.begin());
    const bool is_across = runs_ == Runs::across;
    writes_across_ = cost_of(width_, across_.strides[0], is_across) <
                     cost_of(length_, job_.out_stride, !is_across);
  }

  void add(StridedRun sums, StridedRun terms, std::int64_t count) const {
    constexpr std::int64_t kShortestVector = 8;
    if (count >= kShortestVector && sums.stride == sum_bytes_ && terms.stride == bytes_) {
      add_row_({sums.data, sums.data, terms.data}, count);
    } else {
      add_strided_(sums, terms, count);
    }
  }

  /// The elements between neighbours in the tile's buffer, along the unfolded dim and across it.
  std::pair<std::int64_t, std::int64_t> pitches_of(const Tile& tile) const {
    if (runs_ == Runs::across) return {tile.width, 1};
    return {1, tile.end - tile.begin};
  }

  /// Calls `visit(buffered, out, count)` on runs that cover the tile, in a buffer like its sums.
  template <class Visit>
  void for_each_output_run(const Tile& tile, std::byte* buffer, std::int64_t bytes,
                           const Visit& visit) const {
    const auto [along, across] = pitches_of(tile);
    Loop inner{tile.end - tile.begin, {job_.out_stride, along * bytes}};
    Loop outer{tile.width, {across_.strides[0], across * bytes}};
    if (writes_across_) std::swap(inner, outer);
    for (std::int64_t i = 0; i < outer.size; ++i) {
      visit(StridedRun{buffer + i * outer.strides[1], inner.strides[1]},
            StridedRun{tile.out + i * outer.strides[0], inner.strides[0]}, inner.size);
    }
  }

  void sum_tile(const Tile& tile) const {
    const std::int64_t elements = (tile.end - tile.begin) * tile.width;
    std::memset(tile.sums, 0, elements * sum_bytes_);
    if (job_.adds) {
      for_each_output_run(tile, tile.sums, sum_bytes_, [&](auto... run) { add(run...); });
    }
    add_windows(tile);

    alignas(kCacheLine) std::array<std::byte, kTileBytes / 2> rounded;
    std::byte* results = tile.sums;
    if (sum_bytes_ != bytes_) {
      results = rounded.data();
      simd().narrow(job_.dtype)({results, tile.sums}, elements);
    }
    for_each_output_run(tile, results, bytes_, [&](StridedRun from, StridedRun to, auto count) {
      if (from.stride != bytes_ || to.stride != bytes_) return move_strided_(to, from, count);
      std::memcpy(to.data, from.data, count * bytes_);
    });
  }

  void add_windows(const Tile& tile) const {
    const std::int64_t along = pitches_of(tile).first * sum_bytes_;
    const std::int64_t across = pitches_of(tile).second * sum_bytes_;
    // Adds a run that starts at term k of window w, in column j.
    const auto add_from = [&](std::int64_t w, std::int64_t k, std::int64_t j, const Loop& run) {
      add({tile.sums + (w * job_.step + k - tile.begin) * along + j * across, run.strides[0]},
          {tile.windows + w * job_.window_stride + k * job_.term_stride + j * across_.strides[1],
           run.strides[1]},
          run.size);
    };
    // The first window whose term k lies at or after `position`.
    const auto window_at = [&](std::int64_t position, std::int64_t k) {
      return std::clamp<std::int64_t>(ceil_div(position - k, job_.step), 0, job_.count);
    };
    const auto term_at = [&](std::int64_t position, std::int64_t w) {
      return std::clamp<std::int64_t>(position - w * job_.step, 0, job_.size);
    };
    const std::int64_t first = window_at(tile.begin, job_.size - 1);
    const std::int64_t last = window_at(tile.end, 0) - 1;

    if (runs_ == Runs::within_a_window) {
      for (std::int64_t j = 0; j < tile.width; ++j) {
        for (std::int64_t w = first; w <= last; ++w) {
          const std::int64_t k = term_at(tile.begin, w);
          add_from(w, k, j, {term_at(tile.end, w) - k, {along, job_.term_stride}});
        }
      }
    } else if (runs_ == Runs::across) {
      for (std::int64_t w = first; w <= last; ++w) {
        for (std::int64_t k = term_at(tile.begin, w); k < term_at(tile.end, w); ++k) {
          add_from(w, k, 0, {tile.width, {across, across_.strides[1]}});
        }
      }
    } else {
      for (std::int64_t k = term_at(tile.end, first) - 1; k >= term_at(tile.begin, last); --k) {
        const std::int64_t w = window_at(tile.begin, k);
        const Loop run{window_at(tile.end, k) - w, {job_.step * along, job_.window_stride}};
        for (std::int64_t j = 0; j < tile.width && run.size > 0; ++j) add_from(w, k, j, run);
      }
    }
  }

  const WindowSums& job_;
  Loop across_;
  std::int64_t bytes_;
  std::int64_t sum_bytes_;
  RowKernel add_row_;
  void (*add_strided_)(StridedRun, StridedRun, std::int64_t) = nullptr;
  void (*move_strided_)(StridedRun, StridedRun, std::int64_t) = nullptr;
  std::int64_t length_ = 1;  // Of a full tile.
  std::int64_t width_ = 1;
  Runs runs_ = Runs::within_a_window;
  bool writes_across_ = false;
};

}  // namespace
}  // namespace stridemesh::detail::cpu

void stridemesh::detail::sum_windows_on_cpu(const DenseTensor& out, const DenseTensor& windows,
                                            const WindowPlace& place) {
  const WindowSums job(out, windows, place);
  cpu::WindowSummer(job).run();
}
