#include <numeric>

#include <stridemesh/transform/creation.h>

namespace stridemesh {

DenseTensor full(const Dims& shape, const Scalar& value, DType dtype, Device device) {
  return fill_(empty(shape, dtype, device), detail::checked_cast("full", value, dtype));
}

DenseTensor zeros(const Dims& shape, DType dtype, Device device) {
  return full(shape, 0, dtype, device);
}

DenseTensor empty_like(const DenseTensor& x) {
  DenseTensor result = empty(x.shape(), x.dtype(), x.device(), x.memory_layout());
  detail::DenseAccess::share_lod(result, x);
  return result;
}

DenseTensor zeros_like(const DenseTensor& x) { return fill_(empty_like(x), 0); }

DenseTensor arange(std::int64_t count, DType dtype, Device device) {
  detail::check_shape("arange", {count}, sizeof(std::int64_t));
  const DenseTensor steps = empty({count}, DType::int64);
  std::iota(steps.data<std::int64_t>(), steps.data<std::int64_t>() + count, std::int64_t{0});
  return to(to(steps, dtype), device);
}

}  // namespace stridemesh
