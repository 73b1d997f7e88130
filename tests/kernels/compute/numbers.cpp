#include "kernels/compute/numbers.h"

#include <cmath>
#include <cstring>

#include <omp.h>

#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh::test {

std::vector<DType> dtypes_with(detail::Kinds kinds) {
  std::vector<DType> dtypes;
  for (const DType dtype : kAllDTypes) {
    if ((detail::kind_of(dtype) & kinds) != 0) dtypes.push_back(dtype);
  }
  return dtypes;
}

Number number_of(const Scalar& value) {
  if (is_integer(value.dtype())) return static_cast<Real>(value.to<std::int64_t>());
  return value.to<std::complex<double>>();
}

Scalar scalar_of(Number value, DType dtype) {
  if (is_integer(dtype)) return Scalar(static_cast<std::int64_t>(value.real())).to(dtype);
  return Scalar(std::complex<double>(value)).to(dtype);
}

std::vector<Number> numbers_of(const DenseTensor& x) {
  const DenseTensor host = x.device().is_cpu() ? x : with_storage_on(x, Device::cpu());
  std::vector<Number> numbers;
  for (const std::int64_t position : positions_of(host)) {
    numbers.push_back(number_of({x.dtype(), element_at(host, position)}));
  }
  return numbers;
}

void set_numbers(const DenseTensor& host, const std::function<Number()>& next) {
  for (const std::int64_t position : positions_of(host)) {
    const Scalar value = scalar_of(next(), host.dtype());
    std::memcpy(element_at(host, position), value.data(), element_size(host.dtype()));
    // Any byte but 0 is true.
    if (host.dtype() == DType::bool_ && value.to<bool>()) {
      *element_at(host, position) = static_cast<std::byte>(1 << position % 8);
    }
  }
}

Real random_real(Random& random, Real low, Real high) {
  return low + (high - low) * 0x1p-64L * static_cast<Real>(random.bits());
}

Real rounding_of(DType dtype) {
  const DType real = detail::real_dtype_of(dtype);
  if (real == DType::float16) return 0x1p-11L;
  if (real == DType::bfloat16) return 0x1p-8L;
  if (real == DType::float32) return 0x1p-24L;
  return real == DType::float64 ? 0x1p-53L : 0;
}

bool is_near(Number got, Number wanted, DType dtype, Real slack) {
  if (got == wanted) return true;
  if (rounding_of(dtype) == 0) return false;
  if (std::isnan(wanted.real())) return std::isnan(got.real());
  if (got == number_of(scalar_of(wanted, dtype))) return true;
  const Real subnormal = dtype == DType::float16    ? 0x1p-25L
                         : dtype == DType::bfloat16 ? 0x1p-134L
                                                    : 0;
  // A little more, for results that are rounded twice.
  return std::isfinite(std::abs(wanted)) &&
         std::abs(got - wanted) <=
             slack + 1.01L * (rounding_of(dtype) * std::abs(wanted) + subnormal);
}

std::vector<DenseTensor> run_kernel(std::string_view op, Device device,
                                    const std::vector<DenseTensor>& tensors,
                                    const std::vector<Scalar>& attributes) {
  std::vector<DenseTensor> placed;
  for (const DenseTensor& x : tensors) {
    if (!x.has_storage()) {
      placed.push_back(x);
    } else if (!placed.empty() && x.storage().data() == tensors[0].storage().data()) {
      placed.push_back(placed[0]);
    } else {
      placed.push_back(with_storage_on(x, device));
    }
  }
  const Kernel& kernel = find_kernel(op, device.type, tensors.back().dtype());
  EXPECT_EQ(kernel.args.size(), tensors.size());
  kernel.function(placed, attributes);
  return placed;
}

DenseTensor guarded_output(Random& random, const Dims& shape, DType dtype) {
  return {random_bytes(random, {shape.product() + 128}, dtype).storage(), dtype, shape,
          detail::Geometry::dense(shape).strides, random.between(32, 64)};
}

testing::AssertionResult guards_are_intact(const DenseTensor& after, const DenseTensor& before) {
  const DenseTensor restored = with_storage_on(after, Device::cpu());
  for (const std::int64_t position : positions_of(before)) {
    std::memcpy(element_at(restored, position), element_at(before, position),
                element_size(before.dtype()));
  }
  return same_storage(restored, before);
}

void with_threads(int threads, const std::function<void()>& body) {
  const int usual = omp_get_max_threads();
  omp_set_num_threads(threads);
  detail::cpu::thresholds().per_thread = 64;
  body();
  detail::cpu::thresholds() = {};
  omp_set_num_threads(usual);
}

}  // namespace stridemesh::test
