#include <algorithm>
#include <cmath>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

OpRule rope_rule(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  check_floats(args.name, x);
  if (x.ndim() < 2 || x.size(-1) % 2 != 0) {
    fail<ValueError>(args.name, "x must be (..., sequence, head_dim) with an even head_dim, not ",
                     x.shape());
  }
  if (const std::int64_t start = args.integer("start"); start < 0 || start > INT64_MAX / 2) {
    fail<ValueError>(args.name, "the start ", start, " is not a position");
  }
  if (!(args.real("theta") > 0)) {
    fail<ValueError>(args.name, "theta must be positive, not ", args.number("theta"));
  }
  const Dims labels = broadcast_labels(x.shape(), x.shape());
  // Sharded heads keep even a block-cyclic layout, as they need no offsets.
  const bool moves = x.type().is_sharded(x, x.ndim() - 1) || !args.outputs.empty();
  OpRule rule{.outputs = {{x.shape(), x.dtype(), labels}},
              .labels = {labels},
              .unsharded = label_bits({moves ? x.ndim() - 1 : kMaxDims, kMaxDims}),
              .uses_offsets = moves || x.type().is_sharded(x, x.ndim() - 2)};
  if (args.has("frequencies")) {
    const AnyTensor& frequencies = args.tensor("frequencies");
    check_kind(args.name, frequencies.dtype(), kFloats);
    if (frequencies.shape() != Dims{x.size(-1) / 2}) {
      fail<ValueError>(args.name, "a head_dim of ", x.size(-1), " takes ", x.size(-1) / 2,
                       " frequencies, not a tensor of shape ", frequencies.shape());
    }
    rule.labels.push_back({kMaxDims});
  }
  return rule;
}

/// Each step rounds to Real, as in Hugging Face's models: a late position magnifies the last bit.
template <class Real>
Real rope_frequency(double theta, std::int64_t i, std::int64_t half) {
  const Real exponent = static_cast<Real>(i) / static_cast<Real>(half);
  return 1 / static_cast<Real>(std::pow(double{static_cast<Real>(theta)}, double{exponent}));
}

/// The cosines and the sines, as a host tensor (2, length, half).
template <class Real>
DenseTensor rope_table(const KernelArgs& local, std::int64_t start) {
  const std::int64_t length = local.output().size(-2);
  const std::int64_t half = local.output().size(-1) / 2;
  std::vector<Real> frequencies;
  if (local.args.has("frequencies")) frequencies = to_vector<Real>(local.input("frequencies"));
  while (std::ssize(frequencies) < half) {
    frequencies.push_back(
        rope_frequency<Real>(local.args.real("theta"), std::ssize(frequencies), half));
  }
  DenseTensor table = empty({2, length, half}, dtype_of<Real>());
  Real* cos = table.data<Real>();
  for (std::int64_t position = start; position < start + length; ++position) {
    for (const Real frequency : frequencies) {
      const Real angle = static_cast<Real>(position) * frequency;
      cos[length * half] = std::sin(angle);
      *cos++ = std::cos(angle);
    }
  }
  return table;
}

void rope_composite(const KernelArgs& local, std::int64_t start, bool turns_back) {
  const DenseTensor& out = local.output();
  const DenseTensor x = widened_on(out.device(), local.input(0), local.input(0).dtype());
  const DenseTensor table = to(x.dtype() == DType::float64 ? rope_table<double>(local, start)
                                                           : rope_table<float>(local, start),
                               out.device());
  const DenseTensor cos = table[0];
  const DenseTensor sin = turns_back ? -table[1] : table[1];
  const std::int64_t half = x.size(-1) / 2;
  const DenseTensor a = narrow(x, -1, 0, half);
  const DenseTensor b = narrow(x, -1, half, half);
  const DenseTensor first = a * cos - b * sin;
  const DenseTensor second = b * cos + a * sin;
  copy_(narrow(out, -1, 0, half), first);
  copy_(narrow(out, -1, half, half), second);
}

void rope_fused(const KernelArgs& local, std::int64_t start, bool turns_back) {
  const DenseTensor& out = local.output();
  DenseTensor x = local.input(0);
  x = prepare_data(x, {.contiguous = x.strides().back() != 1, .device = out.device()});
  if (x.ndim() > 4) x = flatten(x, 0, -4);
  while (x.ndim() < 4) x = unsqueeze(x, 0);
  const std::int64_t size = element_size(x.dtype());
  FusedCall call(local);
  layers::Rope job{.batches = x.size(0),
                   .heads = x.size(1),
                   .length = x.size(2),
                   .half = x.size(3) / 2,
                   .batch_stride = x.strides()[0] * size,
                   .head_stride = x.strides()[1] * size,
                   .out = call.rows(out, x.size(3)),
                   .x = {call.keep(x), x.strides()[2] * size, x.dtype()},
                   .start = start,
                   .turns_back = turns_back,
                   .given_frequencies = call.list<float>(local, "frequencies"),
                   .frequencies = {}};
  if (job.given_frequencies == nullptr) {
    // A decoding step would spend more time on the powers than on its one position.
    thread_local std::pair<double, std::vector<float>> last;
    const double theta = local.args.real("theta");
    if (last.first != theta || std::ssize(last.second) != job.half) {
      last = {theta, std::vector<float>(job.half)};
      for (std::int64_t i = 0; i < job.half; ++i) {
        last.second[i] = rope_frequency<float>(theta, i, job.half);
      }
    }
    std::copy(last.second.begin(), last.second.end(), job.frequencies);
  }
  call.run(job);
}

OpKernel rope_kernel(bool turns_back) {
  return on_any_device([turns_back](const KernelArgs& local) {
    const DenseTensor& out = local.output();
    if (out.numel() == 0) return;
    const std::int64_t start = local.args.integer("start") + local.output_offset()[out.ndim() - 2];
    const bool fuses = local.args.outputs.empty() && can_fuse(out.device().type, {out.dtype()}) &&
                       out.size(-1) / 2 <= layers::Rope::kMaxHalf;
    (fuses ? rope_fused : rope_composite)(local, start, turns_back);
  });
}

std::vector<OpParam> rope_params() {
  return {{"x"},
          {"start", ArgType::integer, 0},
          {"theta", ArgType::real, 10000.0},
          {"frequencies", ArgType::tensor, kOptional}};
}

const OpDef& inverse_rope = define_builtin({
    .name = "_inverse_rope",
    .params = rope_params(),
    .rule = rope_rule,
    .kernels = {rope_kernel(true)},
});

}  // namespace

const OpDef& kRopeOp = define_builtin({
    .name = "rope",
    .doc = "Rotary position embedding of x (..., sequence, head_dim), in Hugging Face's "
           "rotate-half form.\nThe first position is `start`. The default frequencies are "
           "theta ** (-2 * i / head_dim).",
    .params = rope_params(),
    .rule = rope_rule,
    .kernels = {rope_kernel(false)},
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return run_as(args.name, inverse_rope, dout, args[1], args[2], args[3]);
                   },
                   Names{"frequencies"}}},
    .samples =
        [] {
          return OpSamples{{sample({2, 2, 3, 4})}, {sample({5, 6}), 7, 100.0}};
        },
});

}  // namespace stridemesh::detail
