#pragma once

// The fused layers that make one pass over their elements, and the launches of all of them. The
// launcher here also has `scratch(bytes)`.

#include <stridemesh/kernels/cuda/compute/layer_rows.h>
#include <stridemesh/kernels/random_stream.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

struct SwigluStep {
  STRIDEMESH_THREAD_CODE void operator()(const RowSpan& at) const {
    SpanValues gate = load_span(job.gate, at);
    const SpanValues up = load_span(job.up, at);
    for_each_lane([&](int i) { gate[i] = evaluate<ElementOp::silu>(gate[i]) * up[i]; });
    store_span(job.out, at, gate);
  }

  layers::Swiglu job;
};

struct SwigluGradStep {
  STRIDEMESH_THREAD_CODE void operator()(const RowSpan& at) const {
    const SpanValues gate = load_span(job.gate, at);
    SpanValues up = load_span(job.up, at);
    SpanValues g = load_span(job.dout, at);
    for_each_lane([&](int i) {
      up[i] = evaluate<ElementOp::silu_grad>(gate[i], g[i] * up[i]);
      g[i] *= evaluate<ElementOp::silu>(gate[i]);
    });
    store_span(job.dgate, at, up);
    store_span(job.dup, at, g);
  }

  layers::SwigluGrad job;
};

struct DropoutStep {
  STRIDEMESH_THREAD_CODE void operator()(const RowSpan& at) const {
    SpanValues x = load_span(job.x, at);
    const std::uint64_t number = job.number_of(at.row) + at.first;
    const auto drop = [&](int i, std::uint64_t own) {
      x[i] *= random_value<RandomLaw::uniform, float>(job.seed, own) < job.p ? 0 : job.scale;
    };
    if (number % 4 == 0) {
      // Spelled so that the compiler sees that four lanes share a block of the stream.
      for_each_lane([&](int i) { drop(i, (number / 4 + i / 4) * 4 | i % 4); });
    } else {
      for_each_lane([&](int i) { drop(i, number + i); });
    }
    store_span(job.out, at, x);
  }

  layers::Dropout job;
};

/// A span's angles serve several heads. Its row counts positions, groups of heads, and batches.
struct RopeStep {
  static constexpr std::int64_t kHeads = 8;

  STRIDEMESH_THREAD_CODE void operator()(const RowSpan& span) const {
    std::int64_t batch = span.row;
    const std::int64_t position = length.take(batch);
    const std::int64_t first_head = groups.take(batch) * kHeads;
    SpanValues cos;
    SpanValues sin;
    for_each_lane([&](int i) {
      const std::int64_t pair = lesser(span.first + i, job.half - 1);
      const float angle = static_cast<float>(job.start + position) *
                          (job.given_frequencies != nullptr ? load_item(job.given_frequencies, pair)
                                                            : job.frequencies[pair]);
      sincosf(angle, &sin[i], &cos[i]);
      if (job.turns_back) sin[i] = -sin[i];
    });
    const RowSpan first(position, span.first, job.half);
    const RowSpan second(position, job.half + span.first, 2 * job.half);
    STRIDEMESH_ROLLED
    for (std::int64_t head = first_head; head < lesser(first_head + kHeads, job.heads); ++head) {
      const layers::FloatRows x = job.x.of(batch, head);
      const layers::FloatRows out = job.out.of(batch, head);
      SpanValues a = load_span(x, first);
      SpanValues b = load_span(x, second);
      for_each_lane([&](int i) {
        const float turned = a[i] * cos[i] - b[i] * sin[i];
        b[i] = b[i] * cos[i] + a[i] * sin[i];
        a[i] = turned;
      });
      store_span(out, first, a);
      store_span(out, second, b);
    }
  }

  layers::Rope job;
  WideDivisor length;
  WideDivisor groups;
};

/// Each block finds its tensor in the launch's arguments.
struct AdamWKernel {
  static constexpr int kSharedBytes = 0;
  static constexpr int kBlockElements = kThreads * kSpanLanes;

  explicit AdamWKernel(const layers::AdamW& job) : factors(job.factors) {
    for (const layers::AdamWTensors& own : job.tensors) {
      first_blocks[count] = static_cast<std::uint32_t>(blocks);
      tensors[count++] = own;
      blocks += ceil_div(own.count, kBlockElements);
    }
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_blocks[middle] <= thread.block ? low : high) = middle;
    }
    const layers::AdamWTensors& own = tensors[low];
    const std::int64_t block = thread.block - first_blocks[low];
    const std::int64_t first = (block * kThreads + thread.index) * kSpanLanes;
    if (first >= own.count) return;
    const RowSpan at(0, first, own.count);
    const layers::FloatRows parameter{own.parameter, 0, own.parameter_dtype};
    const layers::FloatRows exp_avg{own.exp_avg, 0, own.exp_avg_dtype};
    const layers::FloatRows exp_avg_sq{own.exp_avg_sq, 0, own.exp_avg_sq_dtype};
    const SpanValues g = load_span({own.gradient, 0, own.gradient_dtype}, at);
    SpanValues x = load_span(parameter, at);
    SpanValues mean = load_span(exp_avg, at);
    SpanValues square = load_span(exp_avg_sq, at);
    for_each_lane([&](int i) {
      mean[i] += (g[i] - mean[i]) * factors.rate1;
      square[i] = square[i] * factors.beta2 + g[i] * factors.rate2 * g[i];
      const float size = sqrtf(square[i]) * factors.root_scale + factors.eps;
      x[i] = x[i] * factors.decay - mean[i] / size * factors.step_size;
    });
    store_span(parameter, at, x);
    store_span(exp_avg, at, mean);
    store_span(exp_avg_sq, at, square);
  }

  layers::AdamWFactors<float> factors;
  layers::AdamWTensors tensors[layers::AdamW::kMaxTensors] = {};
  std::uint32_t first_blocks[layers::AdamW::kMaxTensors] = {};
  int count = 0;
  std::int64_t blocks = 0;
};

template <class Launcher>
struct LayerLaunches {
  void operator()(const layers::Softmax& job) const {
    launch(RowLayerKernel(SoftmaxRows{{}, job}));
  }
  void operator()(const layers::SoftmaxGrad& job) const {
    launch(RowLayerKernel(SoftmaxGradRows{job}));
  }
  void operator()(const layers::Norm& job) const { launch(RowLayerKernel(NormRows{{}, job})); }
  void operator()(const layers::NormGrad& job) const {
    const Storage scratch = launch.scratch(job.rows * std::int64_t{sizeof(RowScale)});
    auto* const scales = reinterpret_cast<RowScale*>(scratch.data());
    launch(RowLayerKernel(NormGradRows{{}, job, scales}));
    if (job.dweight.data == nullptr && job.dbias.data == nullptr) return;
    launch_spans({ceil_div(job.rows, job.rows_per_sum), job.width}, NormGradColumns{job, scales},
                 launch);
  }
  void operator()(const layers::Loss& job) const { launch(RowLayerKernel(LossRows{{}, job})); }
  void operator()(const layers::LossGrad& job) const {
    launch(RowLayerKernel(LossGradRows{{}, job}));
  }
  void operator()(const layers::Swiglu& job) const { launch_spans(job, SwigluStep{job}, launch); }
  void operator()(const layers::SwigluGrad& job) const {
    launch_spans(job, SwigluGradStep{job}, launch);
  }
  void operator()(const layers::Dropout& job) const { launch_spans(job, DropoutStep{job}, launch); }
  void operator()(const layers::Rope& job) const {
    const std::int64_t groups = ceil_div(job.heads, RopeStep::kHeads);
    launch_spans({job.batches * groups * job.length, job.half},
                 RopeStep{job, WideDivisor(job.length), WideDivisor(groups)}, launch);
  }
  void operator()(const layers::AdamW& job) const { launch(AdamWKernel(job)); }

  Launcher& launch;
};

template <class Launcher>
void launch_layer(const layers::Job& job, Launcher& launch) {
  std::visit(LayerLaunches<Launcher>{launch}, job);
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
