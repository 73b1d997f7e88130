#include <cmath>
#include <limits>

#include <stridemesh/testing/testing.h>

#include "dist/fixtures.h"

namespace stridemesh::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

/// Why x does not match.
template <class Tensor, class Matcher>
std::string complaint(const Tensor& x, const Matcher& matcher) {
  ::testing::StringMatchResultListener why;
  EXPECT_FALSE(::testing::ExplainMatchResult(matcher, x, &why));
  return why.str();
}

TEST(Matchers, NameTheFirstWrongGlobalIndexAndItsOwnerOnEveryRank) {
  const auto check = [](const ProcessMesh& mesh) {
    const DenseTensor values = counting({4, 6});
    const DistTensor x = distribute(values, mesh, {Shard(1)});
    EXPECT_THAT(x, equals_tensor(values));
    x[{1, 0}] = -1;
    x[{0, 4}] = -2;
    EXPECT_EQ(complaint(x, equals_tensor(values)),
              "where element (0, 4) on rank 1 is -2, not 4; it is held by rank 1");
    EXPECT_THAT(complaint(flip(x, {0, 1}), equals_tensor(flip(values, {0, 1}))),
                HasSubstr("element (2, 5) on rank 0 is -1, not 6"));
    EXPECT_THAT(complaint(reshape(x, {24}), equals_tensor(arange(24))),
                HasSubstr("element (4,) on rank 1 is -2, not 4"));
    EXPECT_THAT(complaint(x[{Slice(), 0}], equals_tensor(values[{Slice(), 0}])),
                HasSubstr("element (1,) on rank 0 is -1, not 6"));
    EXPECT_THAT(x[Slice(2, 4)], equals_tensor(values[Slice(2, 4)]));
    EXPECT_EQ(complaint(gather(x), equals_tensor(values)), "where element (0, 4) is -2, not 4");
  };
  on_mesh({2}, check);
  on_mesh({2}, check, on_test_device());
}

TEST(Matchers, FindTheOneReplicaThatDiffers) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const DenseTensor values = counting({6}, DType::float32);
    const DistTensor x = distribute(values, mesh, {Replicate(), Shard(0)});
    EXPECT_THAT(x, replicas_agree());
    if (mesh.context().rank() == 3) x.local()[1] = 4.25;
    EXPECT_EQ(complaint(x, replicas_agree()),
              "where replicas differ: element (4,) on rank 3 is 4.25, not 4 as on rank 1");
    EXPECT_THAT(x, replicas_agree({.absolute = 0.25}));
    EXPECT_THAT(x, Not(replicas_agree({.absolute = 0.125})));
    EXPECT_THAT(complaint(x, equals_tensor(values)),
                HasSubstr("(4,) on rank 3 is 4.25, not 4; it is held by ranks 1,3"));
  });
}

TEST(Matchers, ReduceAPartialTensorAndLetOtherRanksPass) {
  on_ranks(3, [](const Context& ctx) {
    const DistTensor x = distribute(arange(3), ProcessMesh(ctx, {2}, {}, {{2, 0}}), {Partial()});
    EXPECT_THAT(x, equals_tensor(arange(3)));
    EXPECT_THAT(x, replicas_agree());
    if (ctx.rank() == 1) return;
    x.local()[2] = 5;
    EXPECT_EQ(
        complaint(x, equals_tensor(arange(3))),
        "where element (2,) is 10, not 2, once gathered on rank 2; its partial values are on ranks "
        "2,0");
  });
}

TEST(Matchers, CheckShapeAndDtypeFirst) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    const DistTensor x = distribute(arange(4), mesh, {Shard(0)});
    EXPECT_EQ(complaint(x, equals_tensor(counting({2, 2}))), "where the shape is (4,), not (2, 2)");
    EXPECT_EQ(complaint(x, equals_tensor(arange(4, DType::int32))),
              "where the dtype is int64, not int32");
    EXPECT_THAT(x, near_tensor(arange(4, DType::float64), {}));
  });
  EXPECT_EQ(complaint(DenseTensor(), equals_tensor(arange(0))), "where there is no storage");
}

TEST(Matchers, ApplyTolerancesAndKnowTheSpecialNumbers) {
  const auto one = [](auto value) { return from_vector(std::vector{value}); };
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  EXPECT_THAT(one(101.0), near_tensor(one(100.0), {.relative = 0.005, .absolute = 0.5}));
  EXPECT_EQ(complaint(one(101.0), near_tensor(one(100.0), {.relative = 0.005})),
            "where element (0,) is 101, not 100 +- 0.5");
  EXPECT_THAT(one(std::nan("1")), equals_tensor(one(-std::nan("2"))));
  EXPECT_THAT(one(-0.0), equals_tensor(one(0.0)));
  EXPECT_THAT(one(kInfinity), near_tensor(one(kInfinity), {.relative = 1}));
  EXPECT_THAT(one(1.0), Not(near_tensor(one(kInfinity), {.relative = 1})));
  EXPECT_THAT(one(std::nan("")), Not(near_tensor(one(1.0), {.absolute = 9})));
  EXPECT_THAT(one(INT64_MAX), Not(equals_tensor(one(INT64_MAX - 1))));
}

}  // namespace
}  // namespace stridemesh::test
