// Casts to and from the narrow floats, for every bit pattern and on both sides of every tie.

#include <cmath>
#include <cstring>

#include <stridemesh/dense/element.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/transform/creation.h>

#include "kernels/strided.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

/// A format as its specification gives it.
struct Format {
  DType dtype;
  DType bits_dtype;
  int fraction_bits;
  int bias;
  std::uint32_t largest;  ///< The pattern of the largest finite value.
  bool has_infinity;

  std::uint32_t sign() const { return element_size(dtype) == 1 ? 0x80 : 0x8000; }

  /// As if the exponent had no special values.
  double magnitude(std::uint32_t bits) const {
    const int exponent = static_cast<int>(bits >> fraction_bits);
    const double fraction = std::ldexp(bits % (1U << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  double value(std::uint32_t bits) const {
    const std::uint32_t rest = bits % sign();
    const double special = has_infinity && rest == largest + 1 ? INFINITY : NAN;
    return std::copysign(rest <= largest ? magnitude(rest) : special, bits < sign() ? 1 : -1);
  }
};

constexpr std::array kFormats{Format{DType::float16, DType::uint16, 10, 15, 0x7BFF, true},
                              Format{DType::bfloat16, DType::uint16, 7, 127, 0x7F7F, true},
                              Format{DType::float8_e5m2, DType::uint8, 2, 15, 0x7B, true},
                              Format{DType::float8_e4m3fn, DType::uint8, 3, 7, 0x7E, false}};

class SmallFloats : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(SmallFloats);

DenseTensor every_pattern(const Format& format, Device device) {
  return view(arange(2 * format.sign(), format.bits_dtype, device), format.dtype);
}

TEST_P(SmallFloats, WidenExactly) {
  for (const Format& format : kFormats) {
    std::vector<double> expected(2 * format.sign());
    for (std::uint32_t bits = 0; bits < expected.size(); ++bits)
      expected[bits] = format.value(bits);
    for_each_simd_target([&] {
      const DenseTensor wide = to(every_pattern(format, device()), DType::float64);
      EXPECT_TRUE(same_storage(wide, from_vector(expected), true)) << to_string(format.dtype);
    });
  }
}

template <class Wide>
void check_rounding(const Format& format, Device device) {
  std::vector<Wide> values;
  std::vector<std::uint32_t> expected;
  const auto add = [&](Wide value, std::uint32_t bits) {
    if (!format.has_infinity) bits = std::min(bits, format.largest);
    values.insert(values.end(), {value, -value});
    expected.insert(expected.end(), {bits, bits + format.sign()});
  };
  using Limits = std::numeric_limits<Wide>;
  add(Limits::denorm_min(), 0);
  add(Limits::max(), format.largest + 1);
  add(Limits::infinity(), format.largest + 1);
  for (std::uint32_t bits = 0; bits <= format.largest; ++bits) {
    const auto tie = static_cast<Wide>((format.magnitude(bits) + format.magnitude(bits + 1)) / 2);
    add(static_cast<Wide>(format.magnitude(bits)), bits);
    add(std::nextafter(tie, Wide{0}), bits);
    add(tie, bits + bits % 2);
    add(std::nextafter(tie, Limits::infinity()), bits + 1);
  }
  const DenseTensor narrowed = to(to(from_vector(values), device), format.dtype);
  EXPECT_TRUE(
      same_storage(view(narrowed, format.bits_dtype), to(from_vector(expected), format.bits_dtype)))
      << detail::concat(format.dtype, " from ", dtype_of<Wide>());

  const DenseTensor nans =
      to(full({40}, Limits::quiet_NaN(), dtype_of<Wide>(), device), format.dtype);
  for (const std::uint32_t bits : to_vector<std::uint32_t>(view(nans, format.bits_dtype))) {
    EXPECT_TRUE(std::isnan(format.value(bits)));
  }
}

TEST_P(SmallFloats, RoundOnceToNearestEven) {
  for (const Format& format : kFormats) {
    for_each_simd_target([&] { check_rounding<float>(format, device()); });
    check_rounding<double>(format, device());
  }
}

template <class To, class From>
void check_bits_of_cast(const DenseTensor& in) {
  const DenseTensor expected = empty(in.shape(), dtype_of<To>());
  std::transform(in.data<From>(), in.data<From>() + in.numel(), expected.data<To>(),
                 detail::convert<To, From>);
  for_each_simd_target([&] { EXPECT_TRUE(same_storage(to(in, dtype_of<To>()), expected)); });
}

template <class Small>
void check_vector_casts(const Format& format) {
  Random random(1);
  check_bits_of_cast<float, Small>(every_pattern(format, Device::cpu()));
  check_bits_of_cast<Small, float>(random_bytes(random, {100003}, DType::float32));
}

TEST(CpuKernels, VectorCastsEqualScalarOnesEvenInNanPayloads) {
  check_vector_casts<Float16>(kFormats[0]);
  check_vector_casts<BFloat16>(kFormats[1]);
  check_vector_casts<Float8E5M2>(kFormats[2]);
  check_vector_casts<Float8E4M3FN>(kFormats[3]);
}

}  // namespace
}  // namespace stridemesh::test
