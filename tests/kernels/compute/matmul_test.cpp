// The matmul kernel against a plain triple loop.

#include <cmath>
#include <thread>

#include <dlfcn.h>

#include <stridemesh/dense/views.h>

#include "kernels/compute/numbers.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

class MatmulKernel : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(MatmulKernel);

/// Matrices in either order, with gaps, whose batches may repeat or run backwards.
DenseTensor random_matrices(Random& random, Dims shape, std::int64_t rows, std::int64_t columns,
                            DType dtype) {
  const int batch_dims = shape.ndim();
  const bool transposed = random.one_in(2);
  const std::int64_t length = transposed ? rows : columns;
  shape.push_back(transposed ? columns : rows);
  shape.push_back(length + random.between(0, 2));
  DenseTensor x = narrow(random_bytes(random, shape, dtype), -1, 0, length);
  if (!is_integer(dtype)) {
    set_numbers(x, [&] { return Number(random_real(random, -1, 1), random_real(random, -1, 1)); });
  }
  for (int d = 0; d < batch_dims; ++d) {
    if (random.one_in(3)) x = flip(x, {d});
    if (random.one_in(3)) x = expand(narrow(x, d, 0, 1), x.shape());
  }
  return transposed ? transpose(x, -1, -2) : x;
}

testing::AssertionResult multiplies_right(Random& random, Device device, Dims shape, std::int64_t m,
                                          std::int64_t n, std::int64_t k, DType dtype) {
  const DenseTensor a = random_matrices(random, shape, m, k, dtype);
  const DenseTensor b = random_matrices(random, shape, k, n, dtype);
  shape.insert(shape.end(), {m, n});
  const DenseTensor before = guarded_output(random, shape, dtype);
  const DenseTensor out = run_kernel("matmul", device, {before, a, b})[0];
  const std::vector<Number> got = numbers_of(out);
  const std::vector<Number> left = numbers_of(a);
  const std::vector<Number> right = numbers_of(b);
  const Real unit = std::min(rounding_of(dtype), rounding_of(DType::float32));
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    Number sum = 0;
    std::uint64_t bits = 0;
    for (std::int64_t l = 0; l < k; ++l) {
      const Number x = left[i / n * k + l];
      const Number y = right[(i / n / m * k + l) * n + i % n];
      sum += x * y;
      bits += static_cast<std::uint64_t>(static_cast<std::int64_t>(x.real())) *
              static_cast<std::int64_t>(y.real());
    }
    const Number wanted = is_integer(dtype) ? number_of(Scalar(bits).to(dtype)) : sum;
    if (is_near(got[i], wanted, dtype, 4 * k * unit)) continue;
    return testing::AssertionFailure()
           << detail::concat(a, " times ", b, " at ", i, " is ") << got[i] << ", not " << wanted;
  }
  return guards_are_intact(out, before);
}

TEST_P(MatmulKernel, MultipliesBatchesInEveryForm) {
  Random random(6);
  const auto side = [&] { return random.between(1, random.one_in(3) ? 2 : 20); };
  for (const DType dtype : dtypes_with(detail::kNumbers)) {
    for (int run = 0; run < 20; ++run) {
      Dims batch;
      while (batch.ndim() < 3 && random.one_in(2)) batch.push_back(random.between(1, 3));
      const Dims sides{side(), side(), side()};
      ASSERT_TRUE(multiplies_right(random, device(), batch, sides[0], sides[1], sides[2], dtype));
    }
  }
}

TEST_P(MatmulKernel, MultipliesLongSides) {
  Random random(7);
  for (const DType dtype : {DType::int16, DType::bfloat16, DType::float32, DType::complex128}) {
    EXPECT_TRUE(multiplies_right(random, device(), {2}, 1100, 3, 2, dtype));
    EXPECT_TRUE(multiplies_right(random, device(), {}, 3, 2100, 2, dtype));
    EXPECT_TRUE(multiplies_right(random, device(), {}, 3, 2, 1300, dtype));
  }
  EXPECT_TRUE(multiplies_right(random, device(), {}, 515, 521, 1, DType::float16));
}

TEST_P(MatmulKernel, MultipliesByOneVector) {
  Random random(10);
  for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
    for (int run = 0; run < 4; ++run) {
      for (const Dims& sides :
           {Dims{1, 2100, 19}, Dims{1, 19, 2100}, Dims{2100, 1, 19}, Dims{1, 259, 256}}) {
        EXPECT_TRUE(multiplies_right(random, device(), {}, sides[0], sides[1], sides[2], dtype));
      }
    }
  }
}

TEST(MatmulKernelOnCpu, ThreadsAndConcurrentCallersChangeNoBit) {
  Random random(8);
  for (const DType dtype : {DType::bfloat16, DType::float32}) {
    const std::vector tensors{empty({531, 523}, dtype), random_matrices(random, {}, 531, 70, dtype),
                              random_matrices(random, {}, 70, 523, dtype)};
    const auto product = [&] { return run_kernel("matmul", Device::cpu(), tensors)[0]; };
    const DenseTensor usual = product();
    const auto check = [&] { EXPECT_TRUE(same_storage(product(), usual)); };
    for (const int threads : {1, 3}) with_threads(threads, check);
    const std::jthread first(check);
    const std::jthread second(check);
    check();
  }
}

TEST(MatmulKernelOnCpu, LeavesTheProgramsOwnBlasThreadsAsTheyWere) {
  Random random(9);
  void* const library = dlopen("libopenblas.so.0", RTLD_LAZY);
  if (library == nullptr) GTEST_SKIP() << "OpenBLAS is not in a system folder";
  const auto threads = reinterpret_cast<int (*)()>(dlsym(library, "openblas_get_num_threads"));
  const auto set_threads =
      reinterpret_cast<void (*)(int)>(dlsym(library, "openblas_set_num_threads"));
  const int usual = threads();
  set_threads(2);
  const int chosen = threads();
  EXPECT_TRUE(multiplies_right(random, Device::cpu(), {}, 20, 20, 20, DType::float32));
  EXPECT_EQ(threads(), chosen);
  set_threads(usual);
}

}  // namespace
}  // namespace stridemesh::test
