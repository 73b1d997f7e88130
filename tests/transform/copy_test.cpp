#include <stridemesh/dense/views.h>
#include <stridemesh/transform/creation.h>

#include "kernels/strided.h"
#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using Int32s = std::vector<int>;

class DenseCopy : public OnEachDevice {
 protected:
  static DenseTensor counting(const Dims& shape) {
    return view(arange(shape.product(), DType::int32, device()), shape);
  }
};
STRIDEMESH_ON_EACH_DEVICE(DenseCopy);

TEST_P(DenseCopy, BroadcastsAndCasts) {
  const DenseTensor x = zeros({2, 3}, DType::float16, device());
  copy_(x, counting({1, 1, 3}));
  EXPECT_EQ(to_vector<int>(x), (Int32s{0, 1, 2, 0, 1, 2}));
  copy_(x, counting({2, 1}));
  EXPECT_EQ(to_vector<int>(x), (Int32s{0, 0, 0, 1, 1, 1}));
}

TEST_P(DenseCopy, ReadsAnOverlappingSourceFirst) {
  Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const DenseTensor x = counting({8, 8});
    const Dims shape{random.between(1, 8), random.between(1, 8)};
    const auto window = [&] {
      DenseTensor y = random.one_in(2) ? x : transpose(x);
      for (const int d : {0, 1}) {
        y = narrow(random.one_in(2) ? y : flip(y, {d}), d, random.between(0, 8 - shape[d]),
                   shape[d]);
      }
      return y;
    };
    const DenseTensor target = window();
    const DenseTensor source = window();
    std::vector<std::int64_t> expected = positions_of(x);
    const std::vector<std::int64_t> from = positions_of(source);
    const std::vector<std::int64_t> to = positions_of(target);
    for (std::size_t i = 0; i < to.size(); ++i) expected[to[i]] = from[i];
    copy_(target, source);
    ASSERT_EQ(to_vector<std::int64_t>(x), expected);
  }
}

TEST_P(DenseCopy, CrossesDevicesWithAnyStridesAndDTypes) {
  Random random(2);
  const std::array devices{Device::cpu(), device(), test_device(1)};
  for (int trial = 0; trial < 200; ++trial) {
    const Dims shape = random_shape(random, 500);
    const DenseTensor in = random_tensor(random, shape, random.dtype(), true);
    const DenseTensor out =
        random_tensor(random, shape, random.one_in(2) ? in.dtype() : random.dtype(), false);
    const DenseTensor actual = with_storage_on(out, devices[random.between(0, 2)]);
    copy_(actual, with_storage_on(in, devices[random.between(0, 2)]));
    ASSERT_TRUE(same_storage(actual, copy_(out, in), true)) << to_string(in);
  }
}

TEST_P(DenseCopy, RefusedWritesChangeNothing) {
  const DenseTensor x = counting({4});
  EXPECT_REFUSED(ValueError, "overlaps itself", fill_(unfold(x, 0, 2, 1), 9));
  EXPECT_REFUSED(ValueError, "overlaps itself", copy_(expand(x, {2, 4}), x));
  EXPECT_REFUSED(ValueError, "read-only", fill_(x.as_read_only()[0], 9));
  EXPECT_REFUSED(ValueError, "(3,)", copy_(x, counting({3})));
  EXPECT_REFUSED(ValueError, "(2, 4)", copy_(x, counting({2, 4})));
  EXPECT_REFUSED(ValueError, "no storage", copy_(x, DenseTensor()));
  EXPECT_REFUSED(ValueError, "does not fit", fill_(x, 1e10));
  EXPECT_EQ(to_vector<int>(x), (Int32s{0, 1, 2, 3}));
  fill_(as_strided(x, {1, 2}, {0, 2}), 9);
  EXPECT_EQ(to_vector<int>(x), (Int32s{9, 1, 9, 3}));
}

TEST_P(DenseCopy, CopiesOnlyWhereNeeded) {
  const DenseTensor x = counting({2, 3});
  for (const DenseTensor& same : {contiguous(x), to(x, x.dtype()), to(x, device()),
                                  reshape(x, {-1}), contiguous(transpose(x[Slice(0, 1)]))}) {
    EXPECT_EQ(same.raw_data(), x.raw_data());
  }
  EXPECT_NE(clone(x).raw_data(), x.raw_data());
  EXPECT_FALSE(clone(x.as_read_only()).is_read_only());
  EXPECT_EQ(to_vector<int>(reshape(transpose(x), {-1})), (Int32s{0, 3, 1, 4, 2, 5}));
}

TEST_P(DenseCopy, KeepsTheMemoryLayout) {
  const DenseTensor x = contiguous(counting({1, 2, 3}), MemoryLayout::nhwc);
  for (const DenseTensor& y : {x, clone(x), to(x, DType::int8), to(x, test_device(1))}) {
    EXPECT_EQ(y.memory_layout(), MemoryLayout::nhwc);
    EXPECT_EQ(to_vector<int>(as_strided(y, {6}, {1})), (Int32s{0, 3, 1, 4, 2, 5}));
  }
}

TEST_P(DenseCopy, TakesEmptyAndZeroDimTensors) {
  const DenseTensor none = zeros({3, 0, 5}, DType::float32, device());
  EXPECT_EQ(to(transpose(none), DType::int8).shape(), (Dims{5, 0, 3}));
  EXPECT_EQ(reshape(none, {5, -1}).shape(), (Dims{5, 0}));
  EXPECT_REFUSED(ValueError, "reshape", reshape(none, {0, -1}));
  EXPECT_EQ(item(counting({4, 5})[{2, 3}]).to<int>(), 13);
  EXPECT_REFUSED(ValueError, "(3, 0, 5)", item(none));
}

TEST_P(DenseCopy, TheIdentityOfAReductionChangesNothing) {
  for (const DType dtype : kAllDTypes) {
    const DenseTensor x = to(to(from_vector<double>({-0.0, 1, -100, 127, 448}), dtype), device());
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::prod, ReduceOp::max, ReduceOp::min}) {
      if (is_complex(dtype) && op != ReduceOp::sum) continue;
      const DenseTensor y = full(x.shape(), detail::identity_of(op, dtype), dtype, device());
      detail::combine_into(y, y, x, op);
      EXPECT_TRUE(same_storage(y, to(x, Device::cpu()))) << to_string(op);
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
