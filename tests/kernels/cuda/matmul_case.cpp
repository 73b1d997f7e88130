#include "kernels/cuda/matmul_case.h"

#include <complex>
#include <cstring>

#include <stridemesh/dense/views.h>

namespace stridemesh::test {
namespace {

using MatmulNumber = std::complex<double>;

DenseTensor random_matrices(Random& random, const Dims& shape, DType dtype) {
  const int rows = shape.ndim() - 2;
  const bool transposed = random.one_in(2);
  Dims stored = shape;
  for (int d = 0; d < rows; ++d) stored[d] = random.one_in(3) ? 1 : shape[d];
  const std::int64_t length = shape[transposed ? rows : rows + 1];
  const std::int64_t padding = random.one_in(2) ? 0 : random.between(1, 5);
  stored[rows] = shape[transposed ? rows + 1 : rows];
  stored[rows + 1] = length + padding;
  DenseTensor x = filled_from(random, empty(stored, dtype), {0, 1, 2, -1, MatmulNumber(1, -2)});
  x = narrow(x, -1, random.between(0, padding), length);
  if (rows > 0 && random.one_in(4)) x = flip(x, {random.between(0, rows - 1)});
  return expand(transposed ? transpose(x, -1, -2) : x, shape);
}

std::vector<MatmulNumber> matmul_numbers(const DenseTensor& x) {
  std::vector<MatmulNumber> numbers;
  for (const std::int64_t position : positions_of(x)) {
    numbers.push_back(Scalar(x.dtype(), element_at(x, position)).to<MatmulNumber>());
  }
  return numbers;
}

}  // namespace

DenseTensor filled_from(Random& random, DenseTensor x, const std::vector<Scalar>& values) {
  std::vector<Scalar> elements;
  elements.reserve(values.size());
  for (const Scalar& value : values) elements.push_back(value.to(x.dtype()));
  const std::int64_t size = element_size(x.dtype());
  for (std::int64_t i = 0; i < x.storage().nbytes() / size; ++i) {
    std::memcpy(element_at(x, i), elements[random.bits() % elements.size()].data(), size);
  }
  return x;
}

MatmulCase::MatmulCase(Random& random, DType dtype, std::int64_t longest_side) {
  Dims batch;
  for (auto d = random.between(0, 3); d > 0; --d) batch.push_back(random.between(1, 3));
  const auto shape_of = [&](std::int64_t rows, std::int64_t columns) {
    Dims shape = batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return shape;
  };
  const auto side = [&] { return random.one_in(5) ? 1 : random.between(1, longest_side); };
  const std::int64_t m = side();
  const std::int64_t n = side();
  const std::int64_t k = side();
  a = random_matrices(random, shape_of(m, k), dtype);
  b = random_matrices(random, shape_of(k, n), dtype);
  const std::int64_t count = a.numel() / k * n;
  const DenseTensor room = filled_from(random, empty({count + 4}, dtype), {7});
  out = view(narrow(room, 0, random.between(0, 3), count), shape_of(m, n));
}

testing::AssertionResult MatmulCase::is_right(const DenseTensor& result) const {
  const DenseTensor expected = with_storage_on(out, Device::cpu());
  const std::vector<MatmulNumber> left = matmul_numbers(a);
  const std::vector<MatmulNumber> right = matmul_numbers(b);
  const DenseTensor actual = with_storage_on(result, Device::cpu());
  const std::int64_t m = a.size(-2);
  const std::int64_t k = a.size(-1);
  const std::int64_t n = b.size(-1);
  const std::vector<MatmulNumber> products = matmul_numbers(actual);
  for (std::int64_t i = 0; i < out.numel(); ++i) {
    MatmulNumber sum = 0;
    for (std::int64_t j = 0; j < k; ++j) {
      sum += left[i / n * k + j] * right[(i / n / m * k + j) * n + i % n];
    }
    if (products[i] != Scalar(sum).to(out.dtype()).to<MatmulNumber>()) {
      return testing::AssertionFailure()
             << "element " << i << " is " << products[i] << ", not " << sum << ", for "
             << to_string(a) << " @ " << to_string(b);
    }
  }
  std::memcpy(expected.raw_data(), actual.raw_data(), out.nbytes());  // A zero may have any sign.
  return same_storage(actual, expected);
}

}  // namespace stridemesh::test
