// Part of layer_loops.cpp: the layers that make one pass over their elements.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks {

/// How far ahead of a pass its inputs are prefetched.
constexpr std::int64_t kAheadBytes = 1024;

/// Calls body(row, begin, end) for the part of each row that is among the task's elements. Parts
/// meet at multiples of kBlock.
template <class Body>
HWY_INLINE void for_each_part(const LayerTask& task, std::int64_t width, const Body& body) {
  for (std::int64_t row = task.begin / width; row * width < task.end; ++row) {
    const auto column = [&](std::int64_t element) {
      const std::int64_t i = std::max<std::int64_t>(element - row * width, 0);
      return std::min(ceil_div(i, kBlock) * kBlock, width);
    };
    body(row, column(task.begin), column(task.end));
  }
}

/// Beyond this, the sigmoid is 0 or 1. A gate is clamped to it so that an infinity gives the limit.
constexpr float kSaturatedGate = 200;

template <class F>
HWY_FLATTEN void run(const layers::Swiglu job, const LayerTask task) {
  for_each_part(task, job.width, [&](std::int64_t row, std::int64_t begin, std::int64_t end) {
    const Row<F> gate(job.gate, row);
    const Row<F> up(job.up, row);
    const Row<F> out(job.out, row, task.streams);
    for_each_block(begin, end, [&](auto at) {
      gate.prefetch(at, kAheadBytes);
      up.prefetch(at, kAheadBytes);
      const Block x = gate[at];
      const Block power = scaled_exp(minus_abs(x));
      const Block sigmoid = if_less(x, 0, power, kExpScale) / (power + kExpScale);
      out.set(at, greater(x, -kSaturatedGate) * sigmoid * up[at]);
    });
  });
}

template <class F>
HWY_FLATTEN void run(const layers::SwigluGrad job, const LayerTask task) {
  for_each_part(task, job.width, [&](std::int64_t row, std::int64_t begin, std::int64_t end) {
    const Row<F> gate(job.gate, row);
    const Row<F> up(job.up, row);
    const Row<F> dout(job.dout, row);
    const Row<F> dgate(job.dgate, row, task.streams);
    const Row<F> dup(job.dup, row);  // Two outputs that stream at once take twice as long.
    for_each_block(begin, end, [&](auto at) {
      gate.prefetch(at, kAheadBytes);
      up.prefetch(at, kAheadBytes);
      dout.prefetch(at, kAheadBytes);
      const Block x = greater(gate[at], -kSaturatedGate);
      const Block power = scaled_exp(minus_abs(gate[at]));
      const Block inverse = 1 / (power + kExpScale);
      const Block small = power * inverse;
      const Block large = kExpScale * inverse;
      const Block sigmoid = if_less(x, 0, small, large);
      const Block slope = add_product(sigmoid, lesser(x, kSaturatedGate), small * large);
      const Block g = dout[at];
      dgate.set(at, g * up[at] * slope);
      dup.set(at, g * (x * sigmoid));
    });
  });
}

template <class F>
HWY_FLATTEN void run(const layers::Dropout job, const LayerTask task) {
  // Its first number may lie anywhere in a block of the random stream, which has four.
  constexpr std::int64_t kBatch = 4 * kRandomBlocks - kLayerStep;
  std::array<float, 4 * kRandomBlocks + kBlock> draws{};
  const auto draw = vector_loops().random(RandomLaw::uniform, DType::float32).blocks;
  for_each_part(task, job.width, [&](std::int64_t row, std::int64_t begin, std::int64_t end) {
    const Row<F> x(job.x, row);
    const Row<F> out(job.out, row, task.streams);
    for (; begin < end; begin += kBatch) {
      const std::int64_t count = std::min(kBatch, end - begin);
      const std::uint64_t number = job.number_of(row) + begin;
      const auto skipped = static_cast<std::int64_t>(number % 4);
      draw(reinterpret_cast<std::byte*>(draws.data()), job.seed, number / 4,
           ceil_div(skipped + count, std::int64_t{4}));
      for_each_block(begin, begin + count, [&](auto at) {
        const Block uniform = F::in_order(&draws[skipped + at.i - begin]);
        out.set(at, x[at] * zero_if_less(uniform, job.p, job.scale));
      });
    }
  });
}

template <class F>
HWY_FLATTEN void run(const layers::Rope& job, const LayerTask task) {
  const std::int64_t groups = ceil_div(job.length, kRopePositions);
  const std::int64_t batch = task.begin / groups;
  const std::int64_t first = task.begin % groups * kRopePositions;
  const std::int64_t count = std::min(kRopePositions, job.length - first);
  const std::int64_t half = job.half;
  const std::int64_t padded = ceil_div(half, kBlock) * kBlock;
  const auto angles = [&](std::int64_t position, int is_sine) {
    return ScratchRow{task.scratch + (2 * position + is_sine) * padded};
  };
  for (std::int64_t position = 0; position < count; ++position) {
    const float* const from = task.angles + (first + position) * 2 * half;
    for (Full at{0}; at.i < half; at.i += kBlock) {
      angles(position, 0).set(at, F::in_order(from + at.i));
      angles(position, 1).set(at, F::in_order(from + half + at.i) * (job.turns_back ? -1 : 1));
    }
  }
  const auto second_halves = [&](layers::FloatRows rows) {
    rows.data += half * F::size(rows.dtype);
    return rows;
  };
  const std::int64_t head_stride = job.x.head_stride;
  for (std::int64_t head = 0; head < job.heads; ++head) {
    const layers::FloatRows x = job.x.of(batch, head);
    const layers::FloatRows out = job.out.of(batch, head);
    for (std::int64_t position = 0; position < count; ++position) {
      const Row<F> x1(x, first + position);
      const Row<F> x2(second_halves(x), first + position);
      const Row<F> out1(out, first + position, task.streams);
      const Row<F> out2(second_halves(out), first + position, task.streams);
      for_each_block(0, half, [&](auto at) {
        x1.prefetch(at, head_stride);
        x2.prefetch(at, head_stride);
        const Block a = x1[at];
        const Block b = x2[at];
        const Block cos = angles(position, 0)[at];
        const Block sin = angles(position, 1)[at];
        out1.set(at, sub_product(a * cos, b, sin));
        out2.set(at, add_product(b * cos, a, sin));
      });
    }
  }
}

template <class F>
HWY_FLATTEN void run(const layers::AdamW& job, const LayerTask task) {
  const layers::AdamWFactors<float> factors = job.factors;
  const layers::AdamWTensors own = job.tensors[0];
  const Row<F> parameter({own.parameter, 0, own.parameter_dtype}, 0);
  const Row<F> gradient({own.gradient, 0, own.gradient_dtype}, 0);
  const Row<F> exp_avg({own.exp_avg, 0, own.exp_avg_dtype}, 0);
  const Row<F> exp_avg_sq({own.exp_avg_sq, 0, own.exp_avg_sq_dtype}, 0);
  for_each_block(task.begin, task.end, [&](auto at) {
    parameter.prefetch(at, kAheadBytes);
    gradient.prefetch(at, kAheadBytes);
    exp_avg.prefetch(at, kAheadBytes);
    exp_avg_sq.prefetch(at, kAheadBytes);
    const Block g = gradient[at];
    const Block old_mean = exp_avg[at];
    const Block decayed = parameter[at] * factors.decay;
    const Block mean = add_product(old_mean, g - old_mean, factors.rate1);
    const Block square = add_product(exp_avg_sq[at] * factors.beta2, g * factors.rate2, g);
    const Block size = add_product(factors.eps, root(square), factors.root_scale);
    exp_avg.set(at, mean);
    exp_avg_sq.set(at, square);
    parameter.set(at, sub_product(decayed, mean / size, factors.step_size));
  });
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks
HWY_AFTER_NAMESPACE();
