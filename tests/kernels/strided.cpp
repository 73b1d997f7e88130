#include "kernels/strided.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::test {
namespace {

constexpr std::int64_t kGuardElements = 128;

bool equal_but_for_nans(DType dtype, const std::byte* a, const std::byte* b) {
  if (!is_floating_point(dtype) && !is_complex(dtype)) return false;
  const auto same = [](double x, double y) {
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  };
  const auto x = Scalar(dtype, a).to<std::complex<double>>();
  const auto y = Scalar(dtype, b).to<std::complex<double>>();
  return same(x.real(), y.real()) && same(x.imag(), y.imag());
}

}  // namespace

Dims Random::permutation(int ndim) {
  Dims order;
  for (int d = 0; d < ndim; ++d) order.insert(order.begin() + between(0, d), d);
  return order;
}

std::vector<std::int64_t> positions_of(const DenseTensor& x) {
  std::vector<std::int64_t> positions{x.offset()};
  for (int d = 0; d < x.ndim(); ++d) {
    std::vector<std::int64_t> longer;
    longer.reserve(positions.size() * x.shape()[d]);
    for (const std::int64_t position : positions) {
      for (std::int64_t i = 0; i < x.shape()[d]; ++i)
        longer.push_back(position + i * x.strides()[d]);
    }
    positions = std::move(longer);
  }
  return positions;
}

Dims random_shape(Random& random, std::int64_t max_count) {
  Dims shape;
  for (std::int64_t n = random.one_in(3) ? random.between(0, 6) : random.between(2, 3); n > 0;
       --n) {
    const std::array<std::int64_t, 4> sizes{random.between(1, 5), random.between(6, 40),
                                            1 << random.between(1, 8), random.between(41, 700)};
    const std::int64_t size = std::min(sizes[random.between(0, 3)], max_count);
    max_count /= size;
    shape.insert(shape.begin() + random.between(0, shape.ndim()), random.one_in(200) ? 0 : size);
  }
  return shape;
}

DenseTensor random_bytes(Random& random, const Dims& shape, DType dtype) {
  DenseTensor x = empty(shape, dtype);
  std::byte* data = x.raw_data();
  for (std::int64_t left = x.nbytes(); left > 0; left -= 8) {
    const std::uint64_t bits = random.bits();
    std::memcpy(data + x.nbytes() - left, &bits, std::min<std::int64_t>(left, 8));
  }
  return x;
}

DenseTensor random_tensor(Random& random, const Dims& shape, DType dtype, bool is_input) {
  Dims strides = shape;
  const bool plain = random.one_in(3);
  const bool row_major = random.one_in(3);
  const Dims order = random.permutation(shape.ndim());
  std::int64_t offset = kGuardElements + (random.one_in(2) ? 0 : random.between(1, 63));
  std::int64_t span = 1;
  for (int i = shape.ndim() - 1; i >= 0; --i) {
    const std::int64_t d = row_major ? i : order[i];
    std::int64_t stride = span;
    if (!plain && random.one_in(5)) stride += random.between(1, 4);
    if (!plain && is_input && random.one_in(8))
      stride = random.one_in(2) ? 0 : random.between(1, span);
    const std::int64_t reach = std::max<std::int64_t>(shape[d] - 1, 0) * stride;
    const bool flipped = !plain && random.one_in(4);
    strides[d] = flipped ? -stride : stride;
    offset += flipped ? reach : 0;
    span += reach;
  }
  const DenseTensor memory = random_bytes(random, {span + 3 * kGuardElements}, dtype);
  return {memory.storage(), dtype, shape, strides, offset};
}

DenseTensor with_storage_on(const DenseTensor& x, Device device) {
  const Storage& from = x.storage();
  const Storage to = Storage::allocate(from.nbytes(), device);
  if (device.is_cpu()) {
    detail::backend_of("test", x.device())
        .copy_to_host(x.device().index, to.data(), from.data(), from.nbytes());
  } else {
    detail::backend_of("test", device)
        .copy_from_host(device.index, to.data(), from.data(), from.nbytes());
  }
  return {to, x.dtype(), x.shape(), x.strides(), x.offset(), x.memory_layout()};
}

testing::AssertionResult same_storage(const DenseTensor& actual, const DenseTensor& expected,
                                      bool any_nan) {
  const DenseTensor host = with_storage_on(actual, Device::cpu());
  const std::int64_t bytes = expected.storage().nbytes();
  if (std::memcmp(element_at(host, 0), element_at(expected, 0), bytes) == 0) {
    return testing::AssertionSuccess();
  }
  const DType dtype = expected.dtype();
  for (std::int64_t i = 0; i < bytes / element_size(dtype); ++i) {
    const std::byte* got = element_at(host, i);
    const std::byte* wanted = element_at(expected, i);
    if (std::memcmp(got, wanted, element_size(dtype)) == 0) continue;
    if (any_nan && equal_but_for_nans(dtype, got, wanted)) continue;
    return testing::AssertionFailure() << detail::concat(
               "position ", i, " is ", Scalar(dtype, got), ", not ", Scalar(dtype, wanted),
               ", under ", expected, " at offset ", expected.offset());
  }
  return testing::AssertionSuccess();
}

void for_each_simd_target(const std::function<void()>& body) {
  for (const std::int64_t target : detail::cpu::simd_targets()) {
    SCOPED_TRACE(detail::concat("Highway target ", target));
    detail::cpu::force_simd_target(target);
    body();
  }
  detail::cpu::force_simd_target(0);
}

void for_each_engine(Device device, const std::function<void(Random&)>& body) {
  Random random(1);
  if (!device.is_cpu()) return body(random);
  using detail::cpu::Thresholds;
  const Thresholds usual;
  const Thresholds streamed{.tile = 4096, .prefetch = 0, .stream = 0, .per_thread = 32 << 10};
  const Thresholds tiled{.tile = 512, .cached_tile = 4096, .prefetch = 0};
  for (const Thresholds& limits : {usual, streamed, tiled}) {
    SCOPED_TRACE(detail::concat("tiles of ", limits.tile, " bytes"));
    detail::cpu::thresholds() = limits;
    for_each_simd_target([&] { body(random); });
  }
  detail::cpu::thresholds() = usual;
}

}  // namespace stridemesh::test
