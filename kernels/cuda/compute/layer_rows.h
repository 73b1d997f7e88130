#pragma once

// The layers that reduce each row, for RowLayerKernel.

#include <stridemesh/kernels/cuda/compute/layer_grid.h>

namespace stridemesh::detail::cuda {

/// The sums of exp(x - top) and of weight * (x - top), as the top grows.
struct PowerSums {
  float top;
  float powers;
  float weighted;
  float weights;

  /// What is subtracted. Elements that are all -inf so far add nothing.
  STRIDEMESH_THREAD_CODE float pivot() const { return top == -INFINITY ? 0 : top; }

  STRIDEMESH_THREAD_CODE static PowerSums of(const SpanValues& x, int lanes) {
    PowerSums sums{-INFINITY, 0, 0, 0};
    for_each_lane([&](int i) { sums.top = i < lanes ? fmaxf(sums.top, x[i]) : sums.top; });
    for_each_lane([&](int i) { sums.powers += i < lanes ? expf(x[i] - sums.pivot()) : 0; });
    return sums;
  }

  STRIDEMESH_THREAD_CODE PowerSums with_top(float new_top) const {
    PowerSums moved{new_top, 0, 0, weights};
    moved.powers = powers * expf(top - moved.pivot());
    moved.weighted = weighted + weights * (pivot() - moved.pivot());
    return moved;
  }

  STRIDEMESH_THREAD_CODE static PowerSums merge(PowerSums a, PowerSums b) {
    const float joint = fmaxf(a.top, b.top);
    a = a.with_top(joint);
    b = b.with_top(joint);
    return {joint, a.powers + b.powers, a.weighted + b.weighted, a.weights + b.weights};
  }
};

struct FoldsPowers {
  using Total = PowerSums;
  STRIDEMESH_THREAD_CODE static Total merge(Total a, Total b) { return Total::merge(a, b); }
};

struct SoftmaxRows : FoldsPowers {
  STRIDEMESH_THREAD_CODE Total fold(const RowSpan& at) const {
    return Total::of(load_span(job.x, at), at.lanes);
  }
  STRIDEMESH_THREAD_CODE Total conclude(std::int64_t /*row*/, Total sums, bool /*first*/) const {
    sums.powers = job.takes_log ? logf(sums.powers) : 1 / sums.powers;
    return sums;
  }
  STRIDEMESH_THREAD_CODE void write(const RowSpan& at, const Total& sums) const {
    SpanValues x = load_span(job.x, at);
    for_each_lane([&](int i) {
      x[i] = job.takes_log ? x[i] - sums.top - sums.powers : expf(x[i] - sums.top) * sums.powers;
    });
    store_span(job.out, at, x);
  }

  layers::Softmax job;
};

struct SoftmaxGradRows {
  using Total = float;

  STRIDEMESH_THREAD_CODE float fold(const RowSpan& at) const {
    const SpanValues y = load_span(job.takes_log ? layers::FloatRows() : job.y, at, 1);
    const SpanValues g = load_span(job.dout, at);
    float total = 0;
    for_each_lane([&](int i) { total += g[i] * y[i]; });
    return total;
  }
  STRIDEMESH_THREAD_CODE static float merge(float a, float b) { return a + b; }
  STRIDEMESH_THREAD_CODE static float conclude(std::int64_t /*row*/, float total, bool /*first*/) {
    return total;
  }
  STRIDEMESH_THREAD_CODE void write(const RowSpan& at, float total) const {
    const SpanValues y = load_span(job.y, at);
    SpanValues g = load_span(job.dout, at);
    for_each_lane(
        [&](int i) { g[i] = job.takes_log ? g[i] - expf(y[i]) * total : y[i] * (g[i] - total); });
    store_span(job.dx, at, g);
  }

  layers::SoftmaxGrad job;
};

/// Sums about the mean, which merge without cancellation. Rows that are not centred keep a mean of
/// 0.
struct Moments {
  float count;
  float mean;
  float squares;   ///< Of x - mean.
  float terms;     ///< The sum of g.
  float products;  ///< Of g and x - mean.

  STRIDEMESH_THREAD_CODE static Moments of(const SpanValues& x, const SpanValues& g, int lanes,
                                           bool centres) {
    Moments sums{static_cast<float>(lanes), 0, 0, 0, 0};
    if (centres) for_each_lane([&](int i) { sums.mean += x[i]; });
    sums.mean /= sums.count;
    for_each_lane([&](int i) {
      const float d = i < lanes ? x[i] - sums.mean : 0;
      sums.squares += d * d;
      sums.terms += centres ? g[i] : 0;
      sums.products += g[i] * d;
    });
    return sums;
  }

  STRIDEMESH_THREAD_CODE float scale(float eps) const { return 1 / sqrtf(squares / count + eps); }
};

struct FoldsMoments {
  using Total = Moments;

  STRIDEMESH_THREAD_CODE static Total merge(const Total& a, const Total& b) {
    const float apart = b.mean - a.mean;
    const float moved = apart * (b.count / (a.count + b.count));
    return {a.count + b.count, a.mean + moved, a.squares + b.squares + apart * moved * a.count,
            a.terms + b.terms,
            a.products + b.products - a.terms * moved + b.terms * (apart - moved)};
  }
};

/// A row is normalized as (x - mean) * scale.
struct RowScale {
  float mean;
  float scale;
};

struct NormRows : FoldsMoments {
  STRIDEMESH_THREAD_CODE Total fold(const RowSpan& at) const {
    return Total::of(load_span(job.x, at), {}, at.lanes, job.centres);
  }
  STRIDEMESH_THREAD_CODE RowScale conclude(std::int64_t /*row*/, const Total& sums,
                                           bool /*first*/) const {
    return {sums.mean, sums.scale(job.eps)};
  }
  STRIDEMESH_THREAD_CODE void write(const RowSpan& at, RowScale row) const {
    SpanValues x = load_span(job.x, at);
    const SpanValues weight = load_span(job.weight, {0, at.first, job.width}, 1);
    const SpanValues bias = load_span(job.bias, {0, at.first, job.width}, -0.0F);
    for_each_lane([&](int i) { x[i] = (x[i] - row.mean) * row.scale * weight[i] + bias[i]; });
    store_span(job.out, at, x);
  }

  layers::Norm job;
};

struct NormGradRows : FoldsMoments {
  struct Line : RowScale {
    float slope;
    float level;
  };

  STRIDEMESH_THREAD_CODE SpanValues weighted(const RowSpan& at) const {
    SpanValues g = load_span(job.dout, at);
    const SpanValues weight = load_span(job.weight, {0, at.first, job.width}, 1);
    for_each_lane([&](int i) { g[i] *= weight[i]; });
    return g;
  }
  STRIDEMESH_THREAD_CODE Total fold(const RowSpan& at) const {
    return Total::of(load_span(job.x, at), weighted(at), at.lanes, job.centres);
  }
  STRIDEMESH_THREAD_CODE Line conclude(std::int64_t row, const Total& sums, bool first) const {
    const RowScale own{sums.mean, sums.scale(job.eps)};
    if (first) store_item(scales, row, own);
    return {own, sums.products / sums.count * own.scale, sums.terms / sums.count};
  }
  STRIDEMESH_THREAD_CODE void write(const RowSpan& at, const Line& row) const {
    const SpanValues x = load_span(job.x, at);
    SpanValues g = weighted(at);
    for_each_lane([&](int i) {
      g[i] = (g[i] - (x[i] - row.mean) * row.scale * row.slope - row.level) * row.scale;
    });
    store_span(job.dx, at, g);
  }

  layers::NormGrad job;
  RowScale* scales;
};

/// The second launch of NormGrad, with a span for each row of its sums.
struct NormGradColumns {
  STRIDEMESH_THREAD_CODE void operator()(const RowSpan& to) const {
    SpanValues dweight{};
    SpanValues dbias{};
    const std::int64_t end = lesser((to.row + 1) * job.rows_per_sum, job.rows);
    STRIDEMESH_ROLLED
    for (RowSpan at(to.row * job.rows_per_sum, to.first, job.width); at.row < end; ++at.row) {
      const SpanValues x = load_span(job.x, at);
      const SpanValues g = load_span(job.dout, at);
      const RowScale row = load_item(scales, at.row);
      for_each_lane([&](int i) {
        dweight[i] += g[i] * ((x[i] - row.mean) * row.scale);
        dbias[i] += g[i];
      });
    }
    if (job.dweight.data != nullptr) store_span(job.dweight, to, dweight);
    if (job.dbias.data != nullptr) store_span(job.dbias, to, dbias);
  }

  layers::NormGrad job;
  const RowScale* scales;
};

/// The column of a target, or -1 if this shard lacks it.
STRIDEMESH_THREAD_CODE std::int64_t column_of(const layers::Classes& job, std::int64_t target) {
  if (job.classes == nullptr) return target >= 0 && target < job.width ? target : -1;
  // Most shards are one run of classes.
  const std::int64_t lowest = load_item(job.classes, 0);
  const std::int64_t highest = load_item(job.classes, job.width - 1);
  if (target < lowest || target > highest) return -1;
  if (highest - lowest == job.width - 1) return target - lowest;
  std::int64_t low = 0;
  for (std::int64_t high = job.width - 1; low < high;) {
    const std::int64_t middle = (low + high) / 2;
    load_item(job.classes, middle) < target ? low = middle + 1 : high = middle;
  }
  return load_item(job.classes, low) == target ? low : -1;
}

struct LossRows : FoldsPowers {
  STRIDEMESH_THREAD_CODE Total fold(const RowSpan& at) const {
    const SpanValues x = load_span(job.logits, at);
    Total sums = Total::of(x, at.lanes);
    if (job.spread == 0) return sums;
    const SpanValues weight = load_span(job.weight, {0, at.first, job.width}, 1);
    for_each_lane([&](int i) {
      sums.weighted += i < at.lanes ? weight[i] * (x[i] - sums.pivot()) : 0;
      sums.weights += i < at.lanes ? weight[i] : 0;
    });
    return sums;
  }
  STRIDEMESH_THREAD_CODE bool conclude(std::int64_t row, Total sums, bool first) const {
    if (!first) return false;
    const std::int64_t target = load_item(job.targets, row);
    if (job.tops != nullptr) sums = sums.with_top(load_item(job.tops, row));
    float picked = job.spread != 0 ? job.spread * sums.weighted : 0;
    if (const std::int64_t own = column_of(job, target); own >= 0) {
      picked += job.hit * load_span(job.weight, {0, own, own + 1}, 1)[0] *
                (load_span(job.logits, {row, own, own + 1})[0] - sums.top);
    }
    store_item(job.totals, row, target == job.ignore_index ? 1 : sums.powers);
    store_item(job.picked, row, target == job.ignore_index ? 0 : picked);
    return true;
  }
  STRIDEMESH_THREAD_CODE static void write(const RowSpan& /*at*/, bool /*concluded*/) {}

  layers::Loss job;
};

struct LossGradRows : FoldsPowers {
  struct Terms {
    bool is_ignored;
    std::int64_t own;
    float top, factor, share;
  };

  STRIDEMESH_THREAD_CODE Total fold(const RowSpan& at) const {
    return job.tops != nullptr ? Total{} : Total::of(load_span(job.logits, at), at.lanes);
  }
  STRIDEMESH_THREAD_CODE Terms conclude(std::int64_t row, Total sums, bool /*first*/) const {
    if (job.tops != nullptr) sums = {load_item(job.tops, row), load_item(job.totals, row), 0, 0};
    const std::int64_t target = load_item(job.targets, row);
    const float mass = job.masses != nullptr ? load_item(job.masses, row) : 1;
    return {target == job.ignore_index, column_of(job, target), sums.top, mass / sums.powers,
            load_item(job.shares, row)};
  }
  STRIDEMESH_THREAD_CODE void write(const RowSpan& at, const Terms& row) const {
    SpanValues x = load_span(job.logits, at);
    const SpanValues weight = load_span(job.weight, {0, at.first, job.width}, 1);
    for_each_lane([&](int i) {
      const float q = weight[i] * (job.spread + (at.first + i == row.own ? job.hit : 0));
      x[i] = row.is_ignored ? 0 : (expf(x[i] - row.top) * row.factor - q) * row.share;
    });
    store_span(job.dx, at, x);
  }

  layers::LossGrad job;
};

}  // namespace stridemesh::detail::cuda
