#include <algorithm>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/transform/ops/layers/fused.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {

bool can_fuse(DeviceType device, std::initializer_list<DType> dtypes) {
  const auto is_served = [](DType dtype) {
    return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
  };
  return std::ranges::all_of(dtypes, is_served) &&
         (device == DeviceType::cuda || (device == DeviceType::cpu && layers::runs_on_cpu()));
}

bool can_fuse(const AnyTensor& x) {
  return x.ndim() > 0 && x.numel() > 0 && x.memory_layout() == MemoryLayout::nchw &&
         can_fuse(x.device().type, {x.dtype()});
}

void check_floats(std::string_view op, const AnyTensor& x) {
  check_kind(op, x.dtype(), kFloats);
  if (x.device().type == DeviceType::custom) {
    device_kernel("mul", DeviceType::custom, accumulator_of(x.dtype()));
  }
}

OpRule row_rule(const OpArgs& args) {
  const AnyTensor& x = args.tensor(0);
  OpRule rule{.outputs = {{x.shape(), x.dtype(), broadcast_labels(x.shape(), x.shape())}}};
  args.for_each_tensor([&](std::size_t, const AnyTensor& own) {
    rule.labels.push_back(broadcast_labels(own.shape(), x.shape()));
  });
  return rule;
}

OpArg beside_rows(std::string_view op, const AnyTensor& x, const OpArg& other) {
  const auto* own = other.get_if<AnyTensor>();
  if (own == nullptr) return {};
  return own->is_distributed() ? placed_like(op, x, *own) : AnyTensor::borrow(*own);
}

bool has_local_rows(const AnyTensor& x, int first_dim) {
  for (int d = first_dim; d < x.ndim(); ++d) {
    if (x.type().is_sharded(x, d)) return false;
  }
  return true;
}

layers::FloatRows FusedCall::rows(const DenseTensor& x, std::int64_t width) {
  const std::int64_t size = element_size(x.dtype());
  if (x.device() == device_ && !x.is_contiguous()) {
    const auto flat = try_view(DenseAccess::geometry(x), {x.numel() / width, width});
    if (flat && flat->strides[1] == 1) return {keep(x), flat->strides[0] * size, x.dtype()};
  }
  return {block(x, x.dtype()), width * size, x.dtype()};
}

std::byte* FusedCall::block(const DenseTensor& x, DType dtype) {
  if (x.device() == device_ && x.dtype() == dtype && x.is_contiguous()) {
    return keep(x);
  }
  return keep(prepare_data(x, {.contiguous = true, .dtype = dtype, .device = device_}));
}

void FusedCall::run(const layers::Job& job) const {
  device_.is_cpu() ? layers::run_on_cpu(job) : layers::run_on_gpu(op_, job, kept_);
}

DenseTensor widened_on(Device device, const DenseTensor& x, DType dtype) {
  return prepare_data(x, {.dtype = accumulator_of(dtype), .device = device});
}

}  // namespace stridemesh::detail
