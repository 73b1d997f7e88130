// Part of layer_loops.cpp: the layers that reduce each row. A row's first pass finds it in the
// cache, since the last row's longest pass has prefetched it.
//
// Each loop takes its job by value, or every store would make the compiler read it again.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks {

template <class F>
HWY_INLINE float top_of(const Row<F>& x, std::int64_t width) {
  Block top = -kInfinity;
  for_each_block(0, width, [&](auto at) { top = greater(top, within<F>(at, x[at], -kInfinity)); });
  return greatest_of(top);
}

template <class F>
HWY_INLINE float mean_of(const Row<F>& x, std::int64_t width) {
  const auto add = [&](auto at, Block sum) { return sum + x[at]; };
  return quick_sum_over(width, add) / static_cast<float>(width);
}

/// The sum of scaled_exp(x - top). It keeps the terms if `powers` has memory.
template <class F>
HWY_INLINE float sum_powers(const Row<F>& x, std::int64_t width, std::int64_t stride, float top,
                            ScratchRow powers) {
  return sums_over<1>(width, [&](auto at, Block* sums) {
    x.prefetch(at, stride);
    const Block power = within<F>(at, scaled_exp(x[at] - top), 0);
    if (powers.data != nullptr) powers.set(at, power);
    sums[0] = sums[0] + power;
  })[0];
}

template <class F>
HWY_FLATTEN void run(const layers::Softmax job, const LayerTask task) {
  const ScratchRow powers{job.takes_log ? nullptr : task.scratch};
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    const Row<F> x(job.x, row);
    const Row<F> out(job.out, row, task.streams);
    const float top = top_of(x, job.width);
    const float total = sum_powers(x, job.width, job.x.stride, top, powers);
    if (job.takes_log) {
      const float log_of_sum = std::log(total / kExpScale);
      for_each_block(0, job.width, [&](auto at) { out.set(at, x[at] - top - log_of_sum); });
    } else {
      const float share = 1 / total;
      for_each_block(0, job.width, [&](auto at) { out.set(at, powers[at] * share); });
    }
  }
}

template <class F>
HWY_FLATTEN void run(const layers::SoftmaxGrad job, const LayerTask task) {
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    const Row<F> y(job.y, row);
    const Row<F> g(job.dout, row);
    const Row<F> dx(job.dx, row, task.streams);
    const float total = quick_sum_over(job.width, [&](auto at, Block sum) {
      return job.takes_log ? sum + g[at] : add_product(sum, g[at], y[at]);
    });
    for_each_block(0, job.width, [&](auto at) {
      y.prefetch(at, job.y.stride);
      g.prefetch(at, job.dout.stride);
      dx.set(at, job.takes_log ? sub_product(g[at], scaled_exp(y[at]) * (1 / kExpScale), total)
                               : y[at] * (g[at] - total));
    });
  }
}

template <class F>
HWY_FLATTEN void run(const layers::Norm job, const LayerTask task) {
  const Row<F> weight(job.weight, 0);
  const Row<F> bias(job.bias, 0);
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    const Row<F> x(job.x, row);
    const Row<F> out(job.out, row, task.streams);
    const float mean = job.centres ? mean_of(x, job.width) : 0;
    const auto centred = [&](auto at) { return job.centres ? x[at] - mean : x[at]; };
    const float squares = quick_sum_over(job.width, [&](auto at, Block sum) {
      const Block d = within<F>(at, centred(at), 0);
      return add_product(sum, d, d);
    });
    const float scale = 1 / std::sqrt(squares / static_cast<float>(job.width) + job.eps);
    for_each_block(0, job.width, [&](auto at) {
      x.prefetch(at, job.x.stride);
      const Block y = centred(at) * scale;
      const Block factor = weight ? weight[at] : 1;
      out.set(at, bias ? add_product(bias[at], y, factor) : y * factor);
    });
  }
}

template <class F>
HWY_FLATTEN void run(const layers::NormGrad job, const LayerTask task) {
  const std::int64_t padded = ceil_div(job.width, kBlock) * kBlock;
  const ScratchRow dweight{task.scratch};
  const ScratchRow dbias{task.scratch + padded};
  std::fill_n(task.scratch, 2 * padded, 0);
  const Row<F> weight(job.weight, 0);
  const auto count = static_cast<float>(job.width);
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    const Row<F> x(job.x, row);
    const Row<F> g(job.dout, row);
    const Row<F> dx(job.dx, row, task.streams);
    const float mean = job.centres ? mean_of(x, job.width) : 0;
    const auto centred = [&](auto at) { return job.centres ? x[at] - mean : x[at]; };
    const auto weighted = [&](auto at) { return weight ? g[at] * weight[at] : g[at]; };
    const auto totals = sums_over<3>(job.width, [&](auto at, Block* sums) {
      const Block d = within<F>(at, centred(at), 0);
      const Block term = weighted(at);
      sums[0] = add_product(sums[0], d, d);
      sums[1] = add_product(sums[1], d, term);
      if (job.centres) sums[2] = sums[2] + term;
    });
    const float scale = 1 / std::sqrt(totals[0] / count + job.eps);
    const float slope = totals[1] / count * scale;
    const float level = totals[2] / count;
    for_each_block(0, job.width, [&](auto at) {
      x.prefetch(at, job.x.stride);
      g.prefetch(at, job.dout.stride);
      const Block y = centred(at) * scale;
      const Block dout = g[at];
      const Block term = sub_product(weighted(at), y, slope);
      dx.set(at, (job.centres ? term - level : term) * scale);
      if (job.dweight.data != nullptr) dweight.set(at, add_product(dweight[at], dout, y));
      if (job.dbias.data != nullptr) dbias.set(at, dbias[at] + dout);
    });
  }
  const auto deliver = [&](ScratchRow sums, const layers::FloatRows& to) {
    if (to.data == nullptr) return;
    for (Full at{0}; at.i < padded; at.i += kBlock) F::to_order(sums[at], sums.data + at.i);
    std::memcpy(to.data + task.begin / job.rows_per_sum * to.stride, sums.data,
                job.width * sizeof(float));
  };
  deliver(dweight, job.dweight);
  deliver(dbias, job.dbias);
}

/// The column of a row's target, or -1 if this shard lacks it.
HWY_INLINE std::int64_t target_column(const layers::Classes& job, std::int64_t row) {
  const std::int64_t target = job.targets[row];
  if (job.classes == nullptr) return target >= 0 && target < job.width ? target : -1;
  const std::int64_t column =
      std::lower_bound(job.classes, job.classes + job.width, target) - job.classes;
  return column < job.width && job.classes[column] == target ? column : -1;
}

/// What round_high_halves() needs of a float32 from outside.
HWY_INLINE float with_plain_nan(float x) {
  return std::isnan(x) ? std::numeric_limits<float>::quiet_NaN() : x;
}

template <class F>
HWY_FLATTEN void run(const layers::Loss job, const LayerTask task) {
  const Row<F> weight(job.weight, 0);
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    job.totals[row] = 1;
    job.picked[row] = 0;
    if (job.targets[row] == job.ignore_index) continue;
    const Row<F> x(job.logits, row);
    const float top = job.tops != nullptr ? job.tops[row] : top_of(x, job.width);
    job.totals[row] = sum_powers(x, job.width, job.logits.stride, top, {nullptr}) / kExpScale;
    if (job.spread != 0) {
      job.picked[row] =
          job.spread * sums_over<1>(job.width, [&](auto at, Block* sums) {
            sums[0] = add_product(sums[0], within<F>(at, x[at] - top, 0), weight ? weight[at] : 1);
          })[0];
    }
    if (const std::int64_t own = target_column(job, row); own >= 0) {
      job.picked[row] += job.hit * (weight ? weight.element(own) : 1) * (x.element(own) - top);
    }
  }
}

template <class F>
HWY_FLATTEN void run(const layers::LossGrad job, const LayerTask task) {
  const Row<F> weight(job.weight, 0);
  const ScratchRow powers{task.scratch};
  for (std::int64_t row = task.begin; row < task.end; ++row) {
    const Row<F> x(job.logits, row);
    const Row<F> dx(job.dx, row, task.streams);
    if (job.targets[row] == job.ignore_index) {
      for_each_block(0, job.width, [&](auto at) { dx.set(at, 0); });
      continue;
    }
    const float top = job.tops != nullptr ? with_plain_nan(job.tops[row]) : top_of(x, job.width);
    float total = sum_powers(x, job.width, job.logits.stride, top, powers);
    if (job.totals != nullptr) total = job.totals[row] * kExpScale;
    const float factor = with_plain_nan((job.masses != nullptr ? job.masses[row] : 1) / total);
    const float share = with_plain_nan(job.shares[row]);
    const std::int64_t own = target_column(job, row);
    const std::int64_t own_block = own >= 0 ? own - own % kBlock : -1;
    for_each_block(0, job.width, [&](auto at) {
      Block q = job.spread;
      if (at.i == own_block) {
        const Block apart = F::places() - static_cast<float>(own - own_block);
        q = q + zero_if_less(minus_abs(apart), 0, job.hit);
      }
      dx.set(at, sub_product(powers[at] * factor, q, weight ? weight[at] : 1) * share);
    });
  }
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks
HWY_AFTER_NAMESPACE();
