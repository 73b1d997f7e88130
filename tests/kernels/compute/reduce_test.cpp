// The kernels of reductions against plain index loops.

#include <algorithm>
#include <cmath>
#include <limits>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/compute_ops.h>

#include "kernels/compute/numbers.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

class ReduceKernels : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(ReduceKernels);

/// The elements of `in` that go into each element of a result of this shape.
std::vector<std::vector<Number>> groups_of(const DenseTensor& in, const Dims& shape) {
  Dims strides = detail::Geometry::dense(shape).strides;
  for (int d = 0; d < in.ndim(); ++d) strides[d] = shape[d] == 1 ? 0 : strides[d];
  const auto targets = positions_of({Storage(), in.dtype(), in.shape(), strides});
  const std::vector<Number> values = numbers_of(in);
  std::vector<std::vector<Number>> groups(shape.product());
  for (std::size_t i = 0; i < values.size(); ++i) groups[targets[i]].push_back(values[i]);
  return groups;
}

std::size_t first_best(const std::vector<Number>& group, bool largest) {
  std::size_t best = 0;
  for (std::size_t i = 0; i < group.size(); ++i) {
    const Real value = group[i].real();
    if (std::isnan(value)) return i;
    if (largest ? value > group[best].real() : value < group[best].real()) best = i;
  }
  return best;
}

bool is_nan(Number x) { return std::isnan(x.real()); }
std::uint64_t wrapped(Number x) { return static_cast<std::int64_t>(x.real()); }

bool is_total(Number got, const std::vector<Number>& group, bool is_sum, DType dtype) {
  if (is_integer(dtype)) {
    std::uint64_t total = is_sum ? 0 : 1;
    for (const Number x : group) total = is_sum ? total + wrapped(x) : total * wrapped(x);
    return wrapped(got) == total;
  }
  Number total = is_sum ? 0 : 1;
  Real size = 0;
  for (const Number x : group) {
    total = is_sum ? total + x : total * x;
    size += std::abs(x.real()) + std::abs(x.imag());
  }
  const Real scale = is_sum ? 16 * size : 4.L * group.size() * std::abs(total);
  return is_near(got, total, dtype, scale * rounding_of(dtype));
}

/// Factors stay near 1. Other values repeat, and some inputs have a few NaNs and infinities.
DenseTensor random_terms(Random& random, const Dims& shape, DType dtype, std::string_view op) {
  DenseTensor in = random_tensor(random, shape, dtype, true);
  const std::int64_t rarity = 1 << random.between(1, 10);
  const bool has_specials = is_floating_point(dtype) && op != "prod" && random.one_in(3);
  const bool usual = random.one_in(2);
  set_numbers(in, [&]() -> Number {
    if (dtype == DType::bool_) return random.one_in(rarity) != usual;
    if (is_integer(dtype)) {
      const auto bits = static_cast<std::int64_t>(random.bits());
      return op == "prod" ? bits | 1 : random.one_in(rarity) ? bits : random.between(-5, 5);
    }
    if (has_specials && random.one_in(rarity)) {
      return std::numeric_limits<Real>::infinity() * random.between(-1, 1);
    }
    if (op == "prod") return {random_real(random, .999, 1.001), random_real(random, -.001, .001)};
    return {usual ? random_real(random, -1, 3) : random.between(-rarity, rarity), 0.5};
  });
  return in;
}

Dims reduced_at_random(Random& random, Dims shape) {
  for (std::int64_t& size : shape) size = size == 0 || random.one_in(2) ? 1 : size;
  return shape;
}

TEST_P(ReduceKernels, ReduceAnyDimsOfAnyLayout) {
  for_each_engine(device(), [](Random& random) {
    for (const std::string_view op : {"sum", "prod", "amax", "amin"}) {
      const bool is_extreme = op[0] == 'a';
      for (const DType dtype : dtypes_with(is_extreme ? detail::kOrdered : detail::kAllKinds)) {
        for (int run = 0; run < 4; ++run) {
          const Dims shape = random_shape(random, random.one_in(12) ? 20000 : 1500);
          if (shape.product() == 0) continue;
          const DenseTensor in = random_terms(random, shape, dtype, op);
          const DenseTensor before =
              guarded_output(random, reduced_at_random(random, shape),
                             is_extreme ? dtype : detail::sum_dtype_of(dtype));
          const DenseTensor out = run_kernel(op, device(), {before, in})[0];
          const std::vector<Number> got = numbers_of(out);
          const auto groups = groups_of(in, out.shape());
          for (std::size_t i = 0; i < got.size(); ++i) {
            const Number best = groups[i][first_best(groups[i], op == "amax")];
            ASSERT_TRUE(is_extreme ? got[i] == best || (is_nan(got[i]) && is_nan(best))
                                   : is_total(got[i], groups[i], op == "sum", out.dtype()))
                << detail::concat(op, " of ", in, " to ", out, " at ", i, " gave ") << got[i];
          }
          ASSERT_TRUE(guards_are_intact(out, before));
        }
      }
    }
  });
}

TEST_P(ReduceKernels, FindTheFirstBestValueOrNan) {
  for_each_engine(device(), [](Random& random) {
    for (const std::string_view op : {"argmax", "argmin"}) {
      for (const DType dtype : dtypes_with(detail::kOrdered)) {
        for (int run = 0; run < 4; ++run) {
          Dims shape = random.one_in(12) ? Dims{2, 5000} : random_shape(random, 1500);
          if (shape.empty() || shape.product() == 0) continue;
          const DenseTensor in = random_terms(random, shape, dtype, op);
          const std::int64_t dim = random.between(0, shape.ndim() - 1);
          shape[dim] = 1;
          const std::vector before{guarded_output(random, shape, dtype),
                                   guarded_output(random, shape, DType::int64), in};
          const std::vector<DenseTensor> after = run_kernel(op, device(), before, {dim});
          const std::vector<Number> values = numbers_of(after[0]);
          const std::vector<Number> indices = numbers_of(after[1]);
          const auto groups = groups_of(in, shape);
          for (std::size_t i = 0; i < groups.size(); ++i) {
            const std::size_t best = first_best(groups[i], op == "argmax");
            ASSERT_EQ(indices[i].real(), best) << detail::concat(op, " of ", in, " along ", dim);
            ASSERT_TRUE(is_near(values[i], groups[i][best], dtype, 0));
          }
          ASSERT_TRUE(guards_are_intact(after[0], before[0]));
          ASSERT_TRUE(guards_are_intact(after[1], before[1]));
        }
      }
    }
  });
}

TEST_P(ReduceKernels, NothingReducesToTheIdentity) {
  const auto reduced = [](std::string_view op, DType dtype) {
    const DenseTensor in = narrow(empty({3, 2}, dtype), 1, 0, 0);
    return numbers_of(run_kernel(op, device(), {empty({3, 1}, dtype), in})[0]);
  };
  const auto thrice = [](Real value) { return std::vector<Number>(3, value); };
  EXPECT_EQ(reduced("sum", DType::float32), thrice(0));
  EXPECT_EQ(reduced("prod", DType::complex128), thrice(1));
  EXPECT_EQ(reduced("amax", DType::float16), thrice(-std::numeric_limits<Real>::infinity()));
  EXPECT_EQ(reduced("amin", DType::int8), thrice(127));
  EXPECT_EQ(reduced("amin", DType::bool_), thrice(1));
}

TEST_P(ReduceKernels, LongFloat32SumsStayAccurate) {
  const DenseTensor tenths = empty({40000});
  std::fill_n(tenths.data<float>(), tenths.numel(), 0.1F);
  const auto check = [&](const Dims& shape, const Dims& strides, const Dims& result) {
    const DenseTensor in(tenths.storage(), DType::float32, shape, strides);
    const Real wanted = Real{0.1F} * shape.product() / result.product();
    for (const Number sum : numbers_of(run_kernel("sum", device(), {empty(result), in})[0])) {
      EXPECT_TRUE(is_near(sum, wanted, DType::float32, 2e-6 * wanted)) << sum << " for " << wanted;
    }
  };
  check({10000, 10000}, {1, 1}, {1, 1});
  check({1000, 30000, 2}, {2, 1, 1}, {1, 1, 2});
  check({100, 1000, 64}, {3, 32, 1}, {1, 1, 64});
}

TEST(ReduceKernelsOnCpu, TheNumberOfThreadsChangesNoBit) {
  Random random(5);
  for (int run = 0; run < 24; ++run) {
    const Dims shape =
        run % 3 == 0 ? Dims{random.between(5000, 20000), 2} : random_shape(random, 30000);
    if (shape.product() == 0) continue;
    const DenseTensor in = random_tensor(random, shape, DType::float32, true);
    set_numbers(in, [&] { return random_real(random, -1, 1); });
    const std::vector tensors{empty(reduced_at_random(random, shape)), in};
    const DenseTensor alone = run_kernel("sum", Device::cpu(), tensors)[0];
    for (const int threads : {2, 3}) {
      with_threads(threads, [&] {
        EXPECT_TRUE(same_storage(run_kernel("sum", Device::cpu(), tensors)[0], alone));
      });
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
