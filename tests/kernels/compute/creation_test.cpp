// rand, randn and arange against what random_stream.h and compute_ops.h say in words.

#include <array>
#include <cmath>
#include <numbers>

#include <stridemesh/kernels/random_stream.h>

#include "kernels/compute/numbers.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using detail::RandomLaw;
using PhiloxBlock = std::array<std::uint32_t, 4>;

class CreationKernels : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(CreationKernels);

PhiloxBlock philox_of(const PhiloxBlock& counter, std::uint64_t key) {
  const auto x = detail::philox({counter[0], counter[1], counter[2], counter[3]}, key, key >> 32);
  return {x.w0, x.w1, x.w2, x.w3};
}

/// The vectors that Random123 publishes.
TEST(RandomStream, PhiloxGivesTheKnownAnswers) {
  EXPECT_EQ(philox_of({}, 0), (PhiloxBlock{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox_of({~0U, ~0U, ~0U, ~0U}, ~0ULL),
            (PhiloxBlock{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox_of({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0x299f31d0a4093822),
            (PhiloxBlock{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

/// An element's bits, as a fraction.
Real stream_fraction(bool normal, DType dtype, std::uint64_t seed, std::uint64_t number) {
  const std::uint64_t block = number / (dtype == DType::float64 ? 2 : 4);
  const PhiloxBlock words = philox_of(
      {static_cast<std::uint32_t>(block), static_cast<std::uint32_t>(block >> 32), normal, 0},
      seed);
  if (dtype != DType::float64) return words[number % 4] * 0x1p-32L;
  return words[number % 2 * 2] * 0x1p-64L + words[number % 2 * 2 + 1] * 0x1p-32L;
}

bool is_stream_value(Real got, bool normal, DType dtype, std::uint64_t seed, std::uint64_t number) {
  const Real unit = rounding_of(dtype == DType::float64 ? dtype : DType::float32);
  if (!normal) {
    const Real value = std::floor(stream_fraction(false, dtype, seed, number) / unit) * unit;
    const Real place = std::ldexp(2 * rounding_of(dtype), value > 0 ? std::ilogb(value) : 0);
    return got == std::floor(value / place) * place;
  }
  const Real step = dtype == DType::float64 ? 0x1p-62L : 0x1p-30L;
  const Real odd =
      (std::floor(stream_fraction(true, dtype, seed, number & ~1ULL) / step) + .5L) * step;
  const Real radius = std::sqrt(
      -2 *
      std::log(number_of(scalar_of(odd, dtype == DType::float64 ? dtype : DType::float32)).real()));
  const Real quarters = 4 * stream_fraction(true, dtype, seed, number | 1);
  const Real angle =
      (quarters - (std::fmod(quarters, 1.L) >= .5 ? 1 : 0)) * std::numbers::pi_v<Real> / 2;
  const Real wanted = radius * (number % 2 == 0 ? std::cos(angle) : std::sin(angle));
  return is_near(got, wanted, dtype, 5 * unit * radius);
}

TEST_P(CreationKernels, RandomValuesFollowFromSeedAndNumber) {
  for_each_engine(device(), [](Random& random) {
    for (const DType dtype : dtypes_with(detail::kFloats)) {
      for (int run = 0; run < 8; ++run) {
        const bool normal = run % 2 == 1;
        const Dims shape = random_shape(random, run < 2 ? 10000 : 1000);
        if (shape.product() == 0) continue;
        // A view's strides serve as steps. Some numbers carry into the counter's second word.
        const DenseTensor view = random_tensor(random, shape, DType::int8, true);
        const std::int64_t base = random.one_in(2) ? 0 : (std::int64_t{1} << 34) - 300;
        const std::uint64_t seed = random.bits();
        std::vector<Scalar> attributes{seed, base + view.offset()};
        attributes.insert(attributes.end(), view.strides().begin(), view.strides().end());
        const DenseTensor before = guarded_output(random, shape, dtype);
        const DenseTensor out =
            run_kernel(normal ? "randn" : "rand", device(), {before}, attributes)[0];
        const std::vector<Number> got = numbers_of(out);
        const std::vector<std::int64_t> numbers = positions_of(view);
        for (std::size_t i = 0; i < got.size(); ++i) {
          ASSERT_TRUE(is_stream_value(got[i].real(), normal, dtype, seed, base + numbers[i]))
              << detail::concat(out, " at ", i, ", steps ", view.strides(), ", normal ", normal);
        }
        ASSERT_TRUE(guards_are_intact(out, before));
      }
    }
  });
}

TEST_P(CreationKernels, TheRandomStreamIsFrozen) {
  const auto digest = [](std::string_view op, DType dtype) {
    const DenseTensor out = with_storage_on(
        run_kernel(op, device(), {empty({5000}, dtype)}, {std::uint64_t{2024}, 0, 1})[0],
        Device::cpu());
    std::uint32_t hash = 0;
    for (std::int64_t i = 0; i < out.nbytes(); ++i) {
      hash = hash * 16777619U + static_cast<std::uint32_t>(out.raw_data()[i]);
    }
    return hash;
  };
  for_each_simd_target([&] {
    EXPECT_EQ(digest("rand", DType::float32), 3892841284U);
    EXPECT_EQ(digest("randn", DType::bfloat16), 1701225060U);
    EXPECT_EQ(digest("randn", DType::float32), 354026444U);
    EXPECT_EQ(digest("randn", DType::float64), 1719623739U);
  });
}

TEST_P(CreationKernels, RandnHasTheMomentsOfANormalDistribution) {
  constexpr std::int64_t kCount = 100000;
  const std::vector<Number> values =
      numbers_of(run_kernel("randn", device(), {empty({kCount})}, {std::uint64_t{1}, 0, 1})[0]);
  std::array<double, 4> moments{};
  for (std::int64_t i = 0; i < kCount; ++i) {
    const auto x = static_cast<double>(values[i].real());
    const std::array terms{x, x * x, x * x * x * x, x * static_cast<double>(values[i ^ 1].real())};
    for (int k = 0; k < 4; ++k) moments[k] += terms[k] / kCount;
  }
  // Four standard errors each.
  EXPECT_NEAR(moments[0], 0, 0.013);
  EXPECT_NEAR(moments[1], 1, 0.018);
  EXPECT_NEAR(moments[2], 3, 0.13);
  EXPECT_NEAR(moments[3], 0, 0.018);
}

TEST(RandomStream, TheExtremeBitsGiveProperValues) {
  EXPECT_LT((detail::random_pair<RandomLaw::uniform, float>(~0U, 0).even), 1);
  EXPECT_LT((detail::random_pair<RandomLaw::uniform, double>(~0ULL, 0).even), 1);
  EXPECT_EQ((detail::random_pair<RandomLaw::normal, float>(~0U, 0).even), 0);
  EXPECT_FLOAT_EQ((detail::random_pair<RandomLaw::normal, float>(0, 0).even),
                  std::sqrt(62 * std::log(2.F)));
}

TEST_P(CreationKernels, ArangeCountsFromAnyPlace) {
  Random random(10);
  const auto check = [&]<class T>(DType dtype, T start, T step) {
    const DenseTensor before = guarded_output(random, {700}, dtype);
    const DenseTensor out = run_kernel("arange", device(), {before}, {start, step, 11})[0];
    const std::vector<Number> got = numbers_of(out);
    for (int i = 0; i < 700; ++i) {
      const volatile T distance = (11 + i) * step;  // Rounded before the sum.
      ASSERT_EQ(got[i], number_of(Scalar(start + distance).to(dtype))) << to_string(dtype);
    }
    EXPECT_TRUE(guards_are_intact(out, before));
  };
  for (const DType dtype : dtypes_with(detail::kReals)) {
    check(dtype, std::int64_t{100}, std::int64_t{-3});
    check(dtype, -2.5, 0.1);
  }
  check(DType::int64, std::int64_t{1} << 60, std::int64_t{1});
}

}  // namespace
}  // namespace stridemesh::test
