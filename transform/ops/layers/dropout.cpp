#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/ops/elementwise.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/ops/nn.h>

namespace stridemesh::detail {
namespace {

OpRule dropout_rule(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  check_floats(args.name, x);
  if (const double p = args.real("p"); !(p >= 0 && p <= 1)) {
    fail<ValueError>(args.name, "p must be from 0 to 1, not ", Scalar(p));
  }
  return {.outputs = {{x.shape(), x.dtype()}}, .uses_offsets = true};
}

void dropout_kernel(const KernelArgs& local) {
  const DenseTensor& out = local.output();
  if (out.numel() == 0) return;
  const double p = local.args.real("p");
  const double scale = p < 1 ? 1 / (1 - p) : 0;
  const auto seed = local.args.number("seed").to<std::uint64_t>();
  // The row-major position of each of this shard's elements in the global tensor.
  Geometry places = Geometry::dense(local.args.tensor(0).shape());
  places.shape = out.shape();
  const Dims offset = local.output_offset();
  for (int d = 0; d < out.ndim(); ++d) places.offset += offset[d] * places.strides[d];

  if (!local.args.outputs.empty() || !out.is_contiguous() ||
      !can_fuse(out.device().type, {out.dtype()})) {
    const DenseTensor draws = empty(out.shape(), DType::float32, out.device());
    write_random("rand", draws, seed, places);
    const DenseTensor x = widened_on(out.device(), local.input(0), local.input(0).dtype());
    mul_out(out, x, to(draws >= static_cast<float>(p), x.dtype()) * scale);
    return;
  }
  layers::Dropout job{};
  job.width = 1;
  for (int d = out.ndim() - 1; d >= 0; --d) {
    if (job.dims == 0 && places.strides[d] == job.width) {
      job.width *= places.shape[d];
    } else {
      job.sizes[job.dims] = places.shape[d];
      job.steps[job.dims++] = places.strides[d];
    }
  }
  FusedCall call(local);
  job.rows = out.numel() / job.width;
  job.out = call.rows(out, job.width);
  job.x = call.rows(local, 0, job.width);
  job.seed = seed;
  job.p = static_cast<float>(p);
  job.scale = static_cast<float>(scale);
  job.first_number = places.offset;
  call.run(job);
}

}  // namespace

const OpDef& kDropoutOp = define_builtin({
    .name = "dropout",
    .doc = R"(
Zeroes random elements, and divides the others by `1 - p`. An element is zeroed where the
float32 `rand(x.shape, seed=seed)` is below `p`, so the result is the same in every layout.
p: The probability that an element is zeroed.
seed: The seed of the random values.
Returns: A tensor of the shape of `x`.
Communicates: Nothing, unless `x` is Partial or its shards are not intervals, as
  block-cyclic ones.
ValueError: `p` is not between 0 and 1.
>>> x = np.ones(6)
>>> sm.dropout(x, 0.5, seed=2).numpy()
array([0., 0., 2., 0., 0., 0.]))",
    .params = {{"x"}, {"p", ArgType::real}, {"seed", ArgType::integer}},
    .rule = dropout_rule,
    .kernels = {on_any_device(dropout_kernel)},
    // The seed gives the mask again, so nothing is saved.
    .gradients = {{"x",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return run_as(args.name, kDropoutOp, dout, args[1], args[2]);
                   },
                   kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{sample({5, 7}), 0.25, 3}, {sample({2, 3, 2}), 0.5, 4}};
        },
});

}  // namespace stridemesh::detail
