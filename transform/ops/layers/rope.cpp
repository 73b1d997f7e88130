#include <algorithm>
#include <cmath>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

/// The inverse also takes (..., sequence, heads, head_dim).
int sequence_dim(const OpArgs& args) {
  constexpr std::size_t kHeadsFollow = 4;
  return args.tensor(0).ndim() -
         (args.values.size() > kHeadsFollow && args.flag(kHeadsFollow) ? 3 : 2);
}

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
              .uses_offsets = moves || x.type().is_sharded(x, sequence_dim(args))};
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

/// A kernel's call, in which x and out are (..., sequence, head_dim).
struct Rotation {
  const KernelArgs& local;
  DenseTensor out;
  DenseTensor x;
  std::int64_t start;
  bool turns_back;
};

/// The cosines and the sines, as a host tensor (2, length, half).
template <class Real>
DenseTensor rope_table(const Rotation& call) {
  const KernelArgs& local = call.local;
  const std::int64_t length = call.x.size(-2);
  const std::int64_t half = call.x.size(-1) / 2;
  std::vector<Real> frequencies;
  if (local.args.has("frequencies")) frequencies = to_vector<Real>(local.input("frequencies"));
  while (std::ssize(frequencies) < half) {
    frequencies.push_back(
        rope_frequency<Real>(local.args.real("theta"), std::ssize(frequencies), half));
  }
  DenseTensor table = empty({2, length, half}, dtype_of<Real>());
  Real* cos = table.data<Real>();
  for (std::int64_t position = call.start; position < call.start + length; ++position) {
    for (const Real frequency : frequencies) {
      const Real angle = static_cast<Real>(position) * frequency;
      cos[length * half] = std::sin(angle);
      *cos++ = std::cos(angle);
    }
  }
  return table;
}

void rope_composite(const Rotation& call) {
  const DenseTensor& out = call.out;
  const DenseTensor x = widened_on(out.device(), call.x, call.x.dtype());
  const DenseTensor table =
      to(x.dtype() == DType::float64 ? rope_table<double>(call) : rope_table<float>(call),
         out.device());
  const DenseTensor cos = table[0];
  const DenseTensor sin = call.turns_back ? -table[1] : table[1];
  const std::int64_t half = x.size(-1) / 2;
  const DenseTensor a = narrow(x, -1, 0, half);
  const DenseTensor b = narrow(x, -1, half, half);
  const DenseTensor first = a * cos - b * sin;
  const DenseTensor second = b * cos + a * sin;
  copy_(narrow(out, -1, 0, half), first);
  copy_(narrow(out, -1, half, half), second);
}

void rope_fused(const Rotation& rotation) {
  const KernelArgs& local = rotation.local;
  const DenseTensor& out = rotation.out;
  FusedCall call(local);
  const auto heads = [&](const DenseTensor& given) {
    DenseTensor x =
        prepare_data(given, {.contiguous = given.strides().back() != 1, .device = out.device()});
    if (x.ndim() > 4) x = flatten(x, 0, -4);
    const auto stride = [&](int dim) {
      return x.ndim() + dim >= 0 ? x.strides()[x.ndim() + dim] * element_size(x.dtype()) : 0;
    };
    return layers::Heads{{call.keep(x), stride(-2), x.dtype()}, stride(-4), stride(-3)};
  };
  layers::Rope job{.batches = 0,
                   .heads = out.ndim() > 2 ? out.size(-3) : 1,
                   .length = out.size(-2),
                   .half = out.size(-1) / 2,
                   .out = heads(out),
                   .x = heads(rotation.x),
                   .start = rotation.start,
                   .turns_back = rotation.turns_back,
                   .given_frequencies = call.list<float>(local, "frequencies"),
                   .frequencies = {}};
  job.batches = out.numel() / (job.heads * job.length * 2 * job.half);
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
    const int dim = sequence_dim(local.args);
    const auto ordered = [&](const DenseTensor& x) {
      return dim == x.ndim() - 2 ? x : transpose(x, dim, -2);
    };
    const Rotation rotation{local, ordered(out), ordered(local.input(0)),
                            local.args.integer("start") + local.output_offset()[dim], turns_back};
    const bool fuses = local.args.outputs.empty() && can_fuse(out.device().type, {out.dtype()}) &&
                       out.size(-1) / 2 <= layers::Rope::kMaxHalf;
    fuses ? rope_fused(rotation) : rope_composite(rotation);
  });
}

const OpDef& inverse_rope = define_builtin({
    .name = "_inverse_rope",
    .params = {{"x"},
               {"start", ArgType::integer},
               {"theta", ArgType::real},
               {"frequencies", ArgType::tensor, kOptional},
               {"heads_follow", ArgType::flag}},
    .rule = rope_rule,
    .kernels = {rope_kernel(true)},
});

/// If x is a transposed view, so is its gradient, which then needs no copy on the way to x's base.
GradientValue rope_gradient(const AnyTensor& dout, const GradientArgs& args) {
  const Geometry& x = args.tensor(0).type().geometry(args.tensor(0));
  const bool heads_follow = x.ndim() > 2 && x.strides[x.ndim() - 3] < x.strides[x.ndim() - 2];
  const auto swapped = [&](const AnyTensor& y) { return heads_follow ? transpose(y, -3, -2) : y; };
  return swapped(
      run_as(args.name, inverse_rope, swapped(dout), args[1], args[2], args[3], heads_follow));
}

}  // namespace

const OpDef& kRopeOp = define_builtin({
    .name = "rope",
    .doc = R"(
Applies rotary position embedding, in the rotate-half form of Hugging Face. Elements `i` and
`i + head_dim / 2` turn by the angle `position * frequencies[i]`.
x: Floats of shape (..., sequence, head_dim).
start: The position of the first element of the sequence, such as the length of a KV cache.
theta: The base of the default frequencies, `theta ** (-2 * i / head_dim)`.
frequencies: A vector of `head_dim / 2` frequencies to use instead. It gets no gradient.
Returns: A contiguous tensor of the shape of `x`.
Communicates: Nothing, unless the last dim is sharded, or the sequence is block-cyclic.
ValueError: `head_dim` is odd.
>>> x = np.array([[1.0, 0.0], [1.0, 0.0]])
>>> sm.rope(x).numpy()
array([[1.        , 0.        ],
       [0.54030231, 0.84147098]]))",
    .params = {{"x"},
               {"start", ArgType::integer, 0},
               {"theta", ArgType::real, 10000.0},
               {"frequencies", ArgType::tensor, kOptional}},
    .rule = rope_rule,
    .kernels = {rope_kernel(false)},
    .gradients = {{"x", rope_gradient, Names{"frequencies"}}},
    .samples =
        [] {
          return OpSamples{{sample({2, 2, 3, 4})}, {sample({5, 6}), 7, 100.0}};
        },
});

}  // namespace stridemesh::detail
