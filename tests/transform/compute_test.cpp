// What arithmetic on DenseTensor adds to its kernels: promotion, numbers, outputs and refusals.

#include <cmath>
#include <complex>

#include <stridemesh/dense/lod.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>

#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh {
namespace {

using Doubles = std::vector<double>;

class Arithmetic : public test::OnEachDevice {
 protected:
  static DenseTensor of(const Doubles& values, DType dtype, const Dims& shape = {-1}) {
    return to(to(from_vector(values, shape), dtype), device());
  }
};
STRIDEMESH_ON_EACH_DEVICE(Arithmetic);

TEST_P(Arithmetic, PromotesAsPyTorchDoes) {
  using enum DType;
  const auto vector = [](DType dtype) { return of({1, 2}, dtype); };
  const auto point = [](DType dtype) { return of({1}, dtype, {}); };
  const std::complex<double> i(0, 1);
  const std::vector<std::pair<DenseTensor, DType>> results{
      {vector(int32) + vector(float16), float16},
      {vector(uint8) + vector(int8), int16},
      {vector(float16) * vector(bfloat16), float32},
      {vector(float32) + point(float64), float32},
      {vector(int8) + point(int64), int8},
      {vector(int64) + point(float64), float64},
      {point(int8) + point(int32), int32},
      {vector(bool_) + 1, int64},
      {vector(int8) * 1.5, float32},
      {vector(bfloat16) * 1.5, bfloat16},
      {vector(int64) / vector(int64), float32},
      {vector(float64) * i, complex128},
      {vector(int32) * i, complex64},
      {abs(vector(complex128)), float64},
      {where(vector(bool_), 1, 2.0), float32},
      {exp(vector(bool_)), float32},
      {sum(vector(uint8)), int64},
      {var(vector(complex64)), float32}};
  for (std::size_t k = 0; k < results.size(); ++k) {
    EXPECT_EQ(to_string(results[k].first.dtype()), to_string(results[k].second)) << "case " << k;
  }
}

TEST_P(Arithmetic, NumbersKeepTheirMeaning) {
  const DenseTensor bytes = of({0, 44, 255}, DType::uint8);
  EXPECT_EQ(to_vector<double>(bytes + 300), (Doubles{44, 88, 43}));
  EXPECT_EQ(to_vector<double>(bytes < 300), (Doubles{1, 1, 1}));
  EXPECT_EQ(to_vector<double>(bytes == -1), (Doubles{0, 0, 0}));
  EXPECT_REFUSED(ValueError, "[minimum] the value 300 does not fit in uint8", minimum(bytes, 300));
  EXPECT_REFUSED(ValueError, "[remainder] cannot divide uint8 by 0", remainder(bytes, 0));
  EXPECT_REFUSED(ValueError, "negative power -1", pow(bytes, -1));
  EXPECT_EQ(to_vector<double>(of({0x1p-10}, DType::float16) * 0x1p20), Doubles{1024});
  EXPECT_EQ(to_vector<double>(of({0.1}, DType::bfloat16) == 0.1), Doubles{1});
  EXPECT_EQ(to_vector<double>(full({}, 2) * bytes), (Doubles{0, 88, 510}));
}

TEST_P(Arithmetic, OutputsMayOverlapInputsAndHaveAnotherDType) {
  const DenseTensor x = of({1, 2, 3, 4}, DType::float32, {2, 2});
  x += transpose(x);
  EXPECT_EQ(to_vector<double>(x), (Doubles{2, 5, 5, 8}));
  x -= x[0];
  EXPECT_EQ(to_vector<double>(x), (Doubles{0, 0, 3, 3}));
  EXPECT_EQ(to_vector<double>(gt_(clone(x), 1)), (Doubles{0, 0, 1, 1}));
  add_out(transpose(x), of({1, 2}, DType::float64), 0.5);
  EXPECT_EQ(to_vector<double>(x), (Doubles{1.5, 1.5, 2.5, 2.5}));
  EXPECT_REFUSED(ValueError, "read-only", neg_(x.as_read_only()));
  EXPECT_REFUSED(ValueError, "[add]", x + DenseTensor());
  EXPECT_REFUSED(TypeError, "[where] the condition must be bool", where(x, x, x));
  const Device other = device().is_cpu() ? test::test_device() : Device::cpu();
  EXPECT_REFUSED(ValueError, "move it with to()", x + to(x, other));
}

TEST_P(Arithmetic, MatmulTakesVectorsAndComplexNumbers) {
  const DenseTensor m = of({1, 2, 3, 4, 5, 6}, DType::float32, {2, 3});
  EXPECT_EQ(to_vector<double>(matmul(m, m[0])), (Doubles{14, 32}));
  EXPECT_EQ(to_vector<double>(matmul(select(m, 1, 0), m)), (Doubles{17, 22, 27}));
  EXPECT_EQ(matmul(m[0], m[1]).shape(), Dims());
  EXPECT_EQ(to_vector<double>(matmul(expand(m[0], {2, 3}), flip(m[0], {0}))), (Doubles{10, 10}));
  const DenseTensor z = m[0] * std::complex<float>(0, 1);
  EXPECT_EQ(to_vector<double>(real(matmul(z, z))), Doubles{-14});
  EXPECT_FLOAT_EQ(item(norm(z)).to<float>(), std::sqrt(14.0F));
  EXPECT_EQ(item(norm(z, INFINITY)).to<float>(), 3);
  EXPECT_EQ(item(norm(m - 2, 0)).to<float>(), 5);
}

TEST_P(Arithmetic, SoftmaxDoesNotOverflow) {
  const DenseTensor x = of({1000, -INFINITY, 1000}, DType::float32);
  EXPECT_EQ(to_vector<double>(softmax(x, 0)), (Doubles{0.5, 0, 0.5}));
  EXPECT_FLOAT_EQ(item(cross_entropy(x, of({2}, DType::int64, {}))).to<float>(), std::log(2.0F));
}

TEST_P(Arithmetic, ArangeCountsExactly) {
  constexpr std::int64_t kLarge = (std::int64_t{1} << 62) + 1;
  EXPECT_EQ(to_vector<std::int64_t>(arange(kLarge, kLarge + 3, 2, {}, device())),
            (std::vector{kLarge, kLarge + 2}));
  EXPECT_EQ(to_vector<double>(arange(1, 0, -0.25, {}, device())), (Doubles{1, 0.75, 0.5, 0.25}));
  EXPECT_EQ(arange(3, 3).numel(), 0);
  EXPECT_REFUSED(ValueError, "[arange] steps of 0", arange(0, 3, 0));
  EXPECT_REFUSED(ValueError, "do not lead from 3 to 0", arange(3, 0));
  EXPECT_REFUSED(TypeError, "[rand]", rand({2}, 1, DType::int32));
}

TEST_P(Arithmetic, SequencesSurviveOpsThatLeaveTheRowsAlone) {
  const DenseTensor x =
      ones({3, 2}, DType::float32, device()).with_lod(LoD::from_lengths({{1, 2}}));
  EXPECT_NE((x[0] * x).lod(), nullptr);
  EXPECT_NE(matmul(x, transpose(x)).lod(), nullptr);
  EXPECT_NE(softmax(x, 1).lod(), nullptr);
  EXPECT_EQ(sum(x, 0).lod(), nullptr);
}

}  // namespace
}  // namespace stridemesh
