// Registers an RMS norm that knows nothing of ranks or strides, and runs it on sharded views.
//
//   stridemesh launch -n 3 custom_kernel

#include <cmath>
#include <cstdio>
#include <span>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

namespace {

void rms_norm(std::span<const sm::DenseTensor> tensors, std::span<const sm::Scalar> attributes) {
  const float* x = tensors[0].data<float>();
  const float* weight = tensors[1].data<float>();
  auto* out = tensors[2].data<float>();
  const std::int64_t width = tensors[1].numel();
  for (std::int64_t row = 0; row < tensors[0].numel(); row += width) {
    float squares = 0;
    for (std::int64_t i = 0; i < width; ++i) squares += x[row + i] * x[row + i];
    const float scale = std::sqrt(squares / static_cast<float>(width) + attributes[0].to<float>());
    for (std::int64_t i = 0; i < width; ++i) out[row + i] = x[row + i] / scale * weight[i];
  }
}

void register_rms_norm() {
  const sm::ArgNeeds in{.contiguous = true, .dtype = sm::DType::float32};
  const sm::ArgNeeds out{.access = sm::Access::out, .contiguous = true, .dtype = in.dtype};
  sm::register_kernel({.op = "rms_norm",
                       .dtypes = {sm::DType::float32},
                       .args = {in, in, out},
                       .function = rms_norm,
                       .rule = {.dims = "bd,d->bd", .whole = "d"}});
}

}  // namespace

int main(int argc, char** argv) {
  constexpr float kEps = 1e-6F;
  register_rms_norm();
  const sm::Context ctx = sm::init(argc, argv, {.device = sm::DeviceChoice::cpu});
  const sm::ProcessMesh mesh(ctx, {ctx.world_size()});

  // The rows are sharded and strided, and the weight is sharded where the kernel needs it whole.
  const sm::DistTensor x = sm::transpose(sm::randn({13, 10}, 1, mesh, {sm::Shard(1)}));
  const sm::DistTensor weight = sm::rand({13}, 2, mesh, {sm::Shard(0)});
  const sm::DistTensor expected = x * sm::rsqrt(sm::mean(x * x, 1, true) + kEps) * weight;

  const sm::DistTensor y = sm::call_op("rms_norm", {x, weight}, {kEps})[0];
  // A given output may be any view, here every other row of a larger tensor.
  const sm::DistTensor rows = sm::zeros({20, 13}, mesh, {sm::Shard(0)})[sm::Slice({}, {}, 2)];
  sm::call_kernel("rms_norm", {x, weight, rows}, {kEps});

  const sm::DistTensor errors = sm::maximum(sm::abs(y - expected), sm::abs(rows - expected));
  const auto worst = sm::item(sm::gather(sm::amax(errors))).to<float>();
  if (ctx.rank() == 0) std::printf("%s differs by at most %g\n", to_string(y).c_str(), worst);
  return worst < 1e-5F ? 0 : 1;
}
