// What only a GPU can show in good time.

#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <gmock/gmock.h>

#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>

#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

class LargeTensors : public OnEachDevice {
 protected:
  static void run(std::string_view op, const std::vector<DenseTensor>& tensors,
                  const std::vector<Scalar>& attributes = {}) {
    find_kernel(op, GetParam(), tensors.back().dtype()).function(tensors, attributes);
  }
};
STRIDEMESH_ON_EACH_DEVICE(LargeTensors);

TEST_P(LargeTensors, ComputePast2To31Elements) {
  const bool is_large =
      GetParam() == DeviceType::cuda && detail::environment_switch("STRIDEMESH_SLOW_TESTS");
  // Elsewhere a small tensor checks the test itself.
  const std::int64_t side = is_large ? 46400 : 300;
  const std::int64_t count = side * side;
  const DenseTensor x = full({side, side}, 1, DType::uint8, device());
  fill_(x[{side - 1, side - 2}], 5);
  const DenseTensor y = empty({side, side}, DType::uint8, device());
  const auto total_of = [&](const Dims& kept) {
    DenseTensor total = empty(kept, DType::int64, device());
    run("sum", {total, y});
    return total;
  };

  run("add", {y, x, transpose(x)});
  EXPECT_EQ(item(total_of({1, 1})).to<std::int64_t>(), 2 * count + 8);
  run("add", {y, y, x});
  std::vector<std::int64_t> sums(side, 3 * side);
  sums[side - 2] += 8;
  sums[side - 1] += 4;
  EXPECT_TRUE(to_vector<std::int64_t>(total_of({1, side})) == sums);
  copy_(y, transpose(x));
  sums.assign(side, side);
  sums[side - 2] += 4;
  EXPECT_TRUE(to_vector<std::int64_t>(total_of({side, 1})) == sums);

  const DenseTensor index = empty({1}, DType::int64, device());
  run("argmax", {empty({1}, DType::uint8, device()), index, view(x, {count})}, {0});
  EXPECT_EQ(item(index).to<std::int64_t>(), count - 2);
  run("arange", {view(y, {count})}, {std::int64_t{0}, std::int64_t{1}, std::int64_t{0}});
  EXPECT_EQ(item(y[{-1, -1}]).to<std::int64_t>(), (count - 1) % 256);
}

TEST_P(LargeTensors, MatmulKeepsEveryBitOfFloat32AndAddsNarrowFloatsInIt) {
  const auto product_of = [&](DType dtype, std::int64_t depth, double a, double b) {
    const DenseTensor out = empty({128, 128}, dtype, device());
    run("matmul",
        {out, full({128, depth}, a, dtype, device()), full({depth, 128}, b, dtype, device())});
    return to_vector<float>(to(out, DType::float32));
  };
  const double fine = 1 + 0x1p-14;  // TF32 rounds it to 1.
  EXPECT_THAT(product_of(DType::float32, 128, fine, 1), testing::Each(128 * fine));
  EXPECT_THAT(product_of(DType::bfloat16, 4096, 1, 1), testing::Each(4096));
  EXPECT_THAT(product_of(DType::float16, 4096, 1, 1), testing::Each(4096));
}

}  // namespace
}  // namespace stridemesh::test
