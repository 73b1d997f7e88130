#include <stridemesh/kernels/reduce_op.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/transform/call_kernel.h>

#include "support/refusals.h"

namespace stridemesh::test {
namespace {

/// The registry forgets nothing, so each run of a test needs a name of its own.
std::string fresh_op() {
  static int count = 0;
  return "registry_test_" + std::to_string(count++);
}

Kernel idle_kernel(const std::string& op, DeviceType backend, const std::vector<DType>& dtypes) {
  return {op, backend, dtypes, {ArgNeeds()}, [](auto /*tensors*/, auto /*attributes*/) {}};
}

TEST(Registry, FindsByOpBackEndAndDType) {
  const std::string op = fresh_op();
  register_kernel(idle_kernel(op, DeviceType::cpu, {DType::int8, DType::int16}));
  const Kernel& first = find_kernel(op, DeviceType::cpu, DType::int16);
  register_kernel(idle_kernel(op, DeviceType::cpu, {DType::float32}));
  register_kernel(idle_kernel(op, DeviceType::cuda, {DType::int8}));
  EXPECT_EQ(&find_kernel(op, DeviceType::cpu, DType::int8), &first);
  EXPECT_EQ(find_kernel(op, DeviceType::cpu, DType::float32).dtypes, std::vector{DType::float32});
  EXPECT_EQ(find_kernel(op, DeviceType::cuda, DType::int8).backend, DeviceType::cuda);
}

TEST(Registry, SaysWhatThereIsAndNeverFallsBack) {
  const std::string op = fresh_op();
  EXPECT_REFUSED(TypeError, op, find_kernel(op, DeviceType::cpu, DType::int8));
  register_kernel(idle_kernel(op, DeviceType::cpu, {DType::int8}));
  EXPECT_REFUSED(TypeError, "only for cpu (int8)", find_kernel(op, DeviceType::cpu, DType::int16));
  EXPECT_REFUSED(TypeError, "no cuda kernel", find_kernel(op, DeviceType::cuda, DType::int8));
}

TEST(Registry, RefusesAllOfADuplicate) {
  const std::string op = fresh_op();
  register_kernel(idle_kernel(op, DeviceType::cpu, {DType::int8}));
  EXPECT_REFUSED(ValueError, "already has a cpu kernel for int8",
                 register_kernel(idle_kernel(op, DeviceType::cpu, {DType::int16, DType::int8})));
  EXPECT_REFUSED(TypeError, "int16", find_kernel(op, DeviceType::cpu, DType::int16));
  EXPECT_REFUSED(ValueError, "needs a function",
                 register_kernel(idle_kernel(op, DeviceType::cpu, {})));
}

TEST(ReduceOps, NamesRoundTripAndComplexNumbersHaveNoMax) {
  for (const char* name : {"sum", "prod", "max", "min"}) {
    EXPECT_EQ(to_string(parse_reduce_op(name)), name);
  }
  EXPECT_REFUSED(Error, "mean", parse_reduce_op("mean"));
  EXPECT_REFUSED(TypeError, "complex64",
                 detail::check_reducible("op", ReduceOp::max, DType::complex64));
}

TEST(Registry, KeepsUsersFromKernelsThatTrustTheirArguments) {
  EXPECT_REFUSED(ValueError, "internal", call_kernel("copy", {empty({1 << 20}), empty({4})}));
  EXPECT_REFUSED(ValueError, "one element", call_kernel("checksum", {empty({4}), empty({0})}));
}

}  // namespace
}  // namespace stridemesh::test
