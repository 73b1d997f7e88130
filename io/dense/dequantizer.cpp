#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/io/dense/dequantizer.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

std::vector<float> as_floats(const DenseTensor& x) {
  std::vector<float> floats(x.numel());
  if (x.dtype() == DType::float8_e8m0fnu) {
    std::transform(x.raw_data(), x.raw_data() + x.numel(), floats.begin(), [](std::byte exponent) {
      return exponent == std::byte{255} ? NAN : std::ldexp(1.0F, static_cast<int>(exponent) - 127);
    });
  } else {
    copy_disjoint(from_blob(floats.data(), DType::float32, x.shape()), x);
  }
  return floats;
}

}  // namespace

Dequantizer::Dequantizer(const TensorInfo& weight, const DenseTensor& scales, const Dims& block)
    : scales_(as_floats(scales)), block_(block) {
  std::array<std::uint8_t, 256> bytes{};
  std::iota(bytes.begin(), bytes.end(), 0);
  values_ = as_floats(from_blob(bytes.data(), weight.dtype, {std::ssize(bytes)}));
  Dims counts = weight.shape;
  for (int d = 0; d < counts.ndim(); ++d) counts[d] = ceil_div(counts[d], block[d]);
  strides_ = Geometry::dense(counts).strides;
}

void Dequantizer::apply(const StoredBox& box, std::int64_t first, std::span<const std::byte> stored,
                        float* out) const {
  while (!stored.empty()) {
    std::int64_t count = std::ssize(stored);  // Of the next elements that have one scale.
    std::int64_t scale = 0;
    std::int64_t rest = first;
    for (int k = box.order.ndim() - 1; k >= 0; --k) {
      const std::int64_t dim = box.order[k];
      const std::int64_t inside = rest % box.shape[dim];
      const std::int64_t index = box.origin[dim] + inside;
      if (k == box.order.ndim() - 1) {
        count = std::min({count, box.shape[dim] - inside, block_[dim] - index % block_[dim]});
      }
      scale += index / block_[dim] * strides_[dim];
      rest /= box.shape[dim];
    }
    const float factor = scales_[scale];
    for (const std::byte byte : stored.first(count))
      *out++ = values_[static_cast<int>(byte)] * factor;
    stored = stored.subspan(count);
    first += count;
  }
}

}  // namespace stridemesh::detail
