#pragma once

// The gradient of unfold. A thread gathers the windows over one pack of the output, with no
// atomics.

#include <stridemesh/kernels/cuda/compute/numbers.h>
#include <stridemesh/kernels/window_sums.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

template <class T>
class WindowSumKernel {
 public:
  static constexpr int kSharedBytes = 0;
  static constexpr int kLanes = std::min<int>(kWordBytes / sizeof(T), 8);

  explicit WindowSumKernel(const WindowSums& job)
      : out_(job.others.data[0]),
        windows_(job.others.data[1]),
        step_(job.step),
        first_(job.first),
        count_(job.count),
        size_(job.size),
        term_stride_(job.term_stride),
        hop_(job.window_stride - job.step * job.term_stride),
        adds_(job.adds) {
    // A third operand counts the positions along the unfolded dim.
    LoopPlan plan = job.others;
    const auto place = std::find_if(plan.loops.begin(), plan.loops.end(), [&](const Loop& loop) {
      return loop.size == 1 || loop.strides[0] > std::abs(job.out_stride);
    });
    plan.loops.insert(place, Loop{job.length, {job.out_stride, job.term_stride, 1}});
    const Loop& row = plan.loops[0];
    row_size_ = row.size;
    std::copy_n(row.strides.begin(), 3, row_strides_);
    // The lanes of a pack must lie in the same windows.
    const bool shares_windows =
        row.strides[2] == 0 || (job.size | job.step | job.first) % kLanes == 0;
    width_ = shares_windows ? kLanes : 1;
    packs_ = WideDivisor(ceil_div(row_size_, width_));
    rows_ = WideNest<3>(plan, 1);
    blocks = ceil_div(packs_.value() * rows_.count(), kThreads);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    std::int64_t row = std::int64_t{thread.block} * kThreads + thread.index;
    const std::int64_t column = packs_.take(row) * width_;
    if (row >= rows_.count()) return;
    const auto lanes = static_cast<int>(lesser<std::int64_t>(row_size_ - column, width_));
    const auto offsets = rows_.at(row);
    std::byte* const target = out_ + offsets.of[0] + column * row_strides_[0];
    const std::int64_t position = first_ + offsets.of[2] + column * row_strides_[2];
    const std::int64_t window = starts_up_to(position - size_);
    const std::int64_t count = starts_up_to(position) - window;
    const std::int64_t step = row_strides_[1];
    const std::byte* terms =
        windows_ + (offsets.of[1] + column * step + first_ * term_stride_ + window * hop_);

    Sums sums{};
    if (adds_) add(sums, load_lanes<T, kLanes>(target, row_strides_[0], lanes));
    if (is_one_access<T, kLanes>(terms, step, lanes) && hop_ % sizeof(Terms) == 0) {
      add_all<kItemsPerThread>(sums, terms, count, [](auto at) { return load<Terms>(at); });
    } else if (lanes == 1) {
      add_all<kItemsPerThread>(sums, terms, count, [](auto at) { return load<T>(at); });
    } else {
      add_all<1>(sums, terms, count,
                 [&](auto at) { return load_lanes<T, kLanes>(at, step, lanes); });
    }

    Pack<T, kLanes> result;
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) result.lane[i] = quick_convert<T>(sums.lane[i]);
    store_lanes(target, row_strides_[0], lanes, result);
  }

  std::int64_t blocks = 0;

 private:
  using Sums = Pack<ComputeType<T>, kLanes>;
  using Terms = Packed<T, kLanes>;

  STRIDEMESH_THREAD_CODE static void add(Sums& sums, const Terms& packed) {
    const auto terms = same_bits<Pack<T, kLanes>>(packed);
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      sums.lane[i] = combine<ReduceOp::sum>(sums.lane[i], widened(terms.lane[i]));
    }
  }

  STRIDEMESH_THREAD_CODE static void add(Sums& sums, T term) {
    sums.lane[0] = combine<ReduceOp::sum>(sums.lane[0], widened(term));
  }

  /// Adds `count` windows' terms, of which kInFlight are loaded before the first is used.
  template <int kInFlight, class Load>
  STRIDEMESH_THREAD_CODE void add_all(Sums& sums, const std::byte* first, std::int64_t count,
                                      const Load& load_terms) const {
    STRIDEMESH_ROLLED
    for (; count > 0; count -= kInFlight, first += kInFlight * hop_) {
      decltype(load_terms(first)) terms[kInFlight] = {};
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kInFlight; ++k) {
        if (k < count) terms[k] = load_terms(first + k * hop_);
      }
      // A sum that starts from +0 is never -0, so the zeros past the end change nothing.
      STRIDEMESH_UNROLLED
      for (const auto& term : terms) add(sums, term);
    }
  }

  /// How many windows start at or before `position`.
  STRIDEMESH_THREAD_CODE std::int64_t starts_up_to(std::int64_t position) const {
    if (position < 0) return 0;
    step_.take(position);
    return lesser(position + 1, count_);
  }

  std::byte* out_;
  const std::byte* windows_;
  WideDivisor step_;
  std::int64_t first_;
  std::int64_t count_;
  std::int64_t size_;
  std::int64_t term_stride_;
  std::int64_t hop_;  // From a position in one window to the same position in the next.
  bool adds_;
  int width_ = 1;  // The lanes in use.
  std::int64_t row_size_ = 0;
  std::int64_t row_strides_[3] = {};
  WideDivisor packs_;
  WideNest<3> rows_;
};

template <class Launcher>
void launch_window_sums(const WindowSums& job, Launcher& launch) {
  visit_dtype(job.dtype, [&]<class T>(T /*tag*/) {
    // Signed integers wrap as unsigned ones do.
    launch(WindowSumKernel<std::conditional_t<std::is_integral_v<T>, Unit<sizeof(T)>, T>>(job));
  });
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
