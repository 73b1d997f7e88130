// Defines an RMS norm whose kernel knows nothing of ranks or strides. It runs on sharded views, and
// autograd takes its gradient.
//
//   stridemesh launch -n 3 custom_kernel

#include <algorithm>
#include <cmath>
#include <cstdio>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

namespace {

void normalize_rows(const sm::KernelArgs& k) {
  const float* x = k.input("x").data<float>();
  const float* weight = k.input("weight").data<float>();
  auto* out = k.output().data<float>();
  const std::int64_t width = k.input("weight").numel();
  const auto eps = static_cast<float>(k.args.real("eps"));
  for (std::int64_t row = 0; row < k.output().numel(); row += width) {
    float squares = 0;
    for (std::int64_t i = 0; i < width; ++i) squares += x[row + i] * x[row + i];
    const float rms = std::sqrt(squares / static_cast<float>(width) + eps);
    for (std::int64_t i = 0; i < width; ++i) out[row + i] = x[row + i] / rms * weight[i];
  }
}

const sm::AnyTensor& inverse_rms(const sm::GradientArgs& args) {
  const sm::AnyTensor& x = args.tensor("x");
  return args.once([&] { return sm::rsqrt(sm::mean(x * x, -1, true) + args.real("eps")); });
}

sm::GradientValue gradient_of_x(const sm::AnyTensor& dout, const sm::GradientArgs& args) {
  const sm::AnyTensor normal = args.tensor("x") * inverse_rms(args);
  const sm::AnyTensor g = dout * args.tensor("weight");
  return (g - normal * sm::mean(g * normal, -1, true)) * inverse_rms(args);
}

sm::GradientValue gradient_of_weight(const sm::AnyTensor& dout, const sm::GradientArgs& args) {
  return dout * args.tensor("x") * inverse_rms(args);
}

const sm::OpDef& kRmsNorm = sm::register_op({
    .name = "rms_norm",
    .params = {{"x"}, {"weight"}, {"eps", sm::ArgType::real, 1e-6}},
    .rule = sm::LabelRule{.dims = "...d,d->...d", .unsharded = "d"},
    .kernels = {{.function = normalize_rows, .dtypes = {sm::DType::float32}}},
    .gradients = {{"x", gradient_of_x}, {"weight", gradient_of_weight}},
});

float distance(const sm::DistTensor& a, const sm::DistTensor& b) {
  return sm::item(sm::gather(sm::amax(sm::abs(a - b)))).to<float>();
}

}  // namespace

int main(int argc, char** argv) {
  const sm::Context ctx = sm::init(argc, argv, {.device = sm::DeviceChoice::cpu});
  const sm::ProcessMesh mesh(ctx, {ctx.world_size()});

  // The rows are sharded and strided, and the weight is sharded where the kernel needs all of it.
  const sm::DistTensor x =
      sm::transpose(sm::randn({13, 10}, 1, mesh, {sm::Shard(1)})).requires_grad_();
  const sm::DistTensor weight = sm::rand({13}, 2, mesh, {sm::Shard(0)}).requires_grad_();
  const sm::DistTensor expected = x * sm::rsqrt(sm::mean(x * x, 1, true) + 1e-6) * weight;

  const sm::DistTensor y = sm::call_op(kRmsNorm, x, weight);
  // A given output may be any view, here every other row of a larger tensor.
  const sm::DistTensor rows = sm::zeros({20, 13}, mesh, {sm::Shard(0)})[sm::Slice({}, {}, 2)];
  sm::call_op_out(kRmsNorm, {rows}, x, weight);

  sm::backward(sm::sum(rows));
  const std::vector<sm::DistTensor> grads = sm::grad(sm::sum(expected), {x, weight});
  const float worst = std::max({distance(y, expected), distance(rows, expected),
                                distance(x.grad(), grads[0]), distance(weight.grad(), grads[1])});
  if (ctx.rank() == 0) std::printf("%s differs by at most %g\n", to_string(y).c_str(), worst);
  return worst < 1e-5F ? 0 : 1;
}
