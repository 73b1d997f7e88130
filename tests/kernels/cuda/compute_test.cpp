// Each case runs in the simulator and, where there is one, on the GPU. Reductions and matmul are
// compared with plain loops, and the rest with the CPU's kernels.

#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <string>
#include <vector>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/kernels/cuda/compute/reduce_grid.h>
#include <stridemesh/kernels/registry.h>

#include "kernels/cuda/matmul_case.h"
#include "kernels/cuda/simulated_compute.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using detail::ElementOp;
using Number = std::complex<double>;
using Operands = std::vector<DenseTensor>;
using Scalars = std::vector<Scalar>;

std::vector<DType> dtypes_among(detail::Kinds kinds) {
  std::vector<DType> dtypes;
  for (const DType dtype : kAllDTypes) {
    if ((detail::kind_of(dtype) & kinds) != 0) dtypes.push_back(dtype);
  }
  return dtypes;
}

Number number_at(const DenseTensor& x, std::int64_t position) {
  return Scalar(x.dtype(), element_at(x, position)).to<Number>();
}

bool is_same_number(Number a, Number b) {
  return a == b || (std::isnan(std::abs(a)) && std::isnan(std::abs(b)));
}

/// Compares the whole storages. Devices may round inexact functions differently.
testing::AssertionResult close_storage(const DenseTensor& actual, const DenseTensor& expected) {
  const DType part = detail::real_dtype_of(actual.dtype());
  if (!is_floating_point(part)) return same_storage(actual, expected);
  const double tolerance = part == DType::float64 ? 1e-13 : element_size(part) == 4 ? 2e-6 : 8e-3;
  const std::int64_t size = element_size(actual.dtype());
  for (std::int64_t i = 0; i < actual.storage().nbytes() / size; ++i) {
    if (std::memcmp(element_at(actual, i), element_at(expected, i), size) == 0) continue;
    const Number a = number_at(actual, i);
    const Number b = number_at(expected, i);
    const bool is_close = std::abs(a - b) / (1 + std::abs(b)) <= tolerance;
    if (!is_close && !is_same_number(a, b)) {
      return testing::AssertionFailure() << "position " << i << " has " << a << ", not " << b;
    }
  }
  return testing::AssertionSuccess();
}

class CudaCompute : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (on_gpu()) {
      STRIDEMESH_SKIP_WITHOUT_GPU();
    }
  }

  static bool on_gpu() { return GetParam(); }

  static Operands copies_on(Operands tensors, Device device) {
    const std::byte* const out = tensors[0].raw_data();
    for (DenseTensor& x : tensors) {
      const bool is_out = &x != tensors.data() && x.raw_data() == out;
      if (x.has_storage()) x = is_out ? tensors[0] : with_storage_on(x, device);
    }
    return tensors;
  }

  /// Returns the tensors as the kernel leaves them, on copies of their storages.
  Operands run(std::string_view op, const Operands& given, const Scalars& attributes = {}) {
    Operands tensors = copies_on(given, on_gpu() ? Device::cuda() : Device::cpu());
    if (on_gpu()) {
      find_kernel(op, DeviceType::cuda, tensors.back().dtype()).function(tensors, attributes);
      return copies_on(tensors, Device::cpu());
    }
    Simulator simulator(tensors, op.starts_with("arg") ? 2 : 1);
    simulator.count_conflicts = counting;
    if (!counting && random.one_in(4)) {
      simulator.max_elements = 1 + tensors[0].numel() / random.between(2, 5);
    }
    simulate_compute(op, tensors, attributes, simulator);
    tally = simulator.tally;
    return tensors;
  }

  static DenseTensor on_cpu(std::string_view op, const Operands& given, const Scalars& attributes) {
    const Operands tensors = copies_on(given, Device::cpu());
    find_kernel(op, DeviceType::cpu, tensors.back().dtype()).function(tensors, attributes);
    return tensors[0];
  }

  /// `make(dtype, is_input)` gives a tensor. Unless counting, some inputs are numbers, or `out`.
  template <class Make>
  void check_map(ElementOp op, DType dtype, const Make& make) {
    const detail::ElementOpInfo& info = detail::info_of(op);
    Scalars values{1, 2, 3, -1, 0.5, Number(-2.25, 1), Number(0.75, -0.5)};
    if (!is_complex(dtype)) values.insert(values.end(), {0, 0, -128, 100, INFINITY, NAN});
    Operands tensors{filled_from(random, make(detail::result_of(op, dtype), false), values)};
    const DenseTensor out = tensors[0];
    Scalars numbers;
    for (int i = 0; i < info.inputs; ++i) {
      const DType own = op == ElementOp::where && i == 0 ? DType::bool_ : dtype;
      if (!counting && info.inputs > 1 && random.one_in(5)) {
        tensors.emplace_back(Storage(), own, out.shape(), out.strides());
        numbers.push_back(values[random.bits() % values.size()].to(detail::accumulator_of(own)));
      } else if (!counting && own == out.dtype() && random.one_in(5)) {
        tensors.push_back(out);
      } else {
        tensors.push_back(filled_from(random, make(own, true), values));
      }
    }
    EXPECT_TRUE(
        close_storage(run(info.name, tensors, numbers)[0], on_cpu(info.name, tensors, numbers)))
        << info.name << " of " << detail::join(tensors);
    if (!on_gpu()) {
      EXPECT_EQ(tally.stored_bytes, out.nbytes()) << "bytes written twice";
    }
  }

  /// Small whole numbers, so that any order is exact and ties are many, with a few that stand out.
  DenseTensor to_reduce(std::string_view op, const DenseTensor& x) {
    const bool is_signed = x.dtype() >= DType::int8;
    filled_from(random, x,
                op != "prod"            ? Scalars{0, 1, 2, Number(is_signed ? -3 : 3, 1)}
                : is_complex(x.dtype()) ? Scalars{1, -1, Number(0, 1)}
                                        : Scalars{1, is_signed ? -1 : 1});
    const bool takes_nan = is_floating_point(x.dtype()) && op.starts_with('a') && random.one_in(3);
    if (op.starts_with('a') && random.one_in(6)) {
      return filled_from(random, x, {op.ends_with("max") ? -INFINITY : INFINITY});
    }
    const std::vector<std::int64_t> positions = positions_of(x);
    for (auto left = random.between(0, 3); left > 0 && x.numel() > 0; --left) {
      const double odd = op == "prod" ? 0 : takes_nan ? NAN : random.one_in(2) ? 9 : -9;
      std::memcpy(element_at(x, positions[random.bits() % positions.size()]),
                  Scalar(odd).to(x.dtype()).data(), element_size(x.dtype()));
    }
    return x;
  }

  void check_reduce(std::string_view op, const DenseTensor& in, const Dims& shape) {
    const bool adds = op == "sum" || op == "prod";
    const DType dtype = adds ? detail::sum_dtype_of(in.dtype()) : in.dtype();
    const DenseTensor out = random_bytes(random, shape, dtype);
    const double sign = op.ends_with("max") ? 1 : -1;
    const Number none =
        adds ? Number(op == "prod" ? 1 : 0)
             : detail::identity_of(sign > 0 ? ReduceOp::max : ReduceOp::min, dtype).to<Number>();
    std::vector<Number> totals(out.numel(), none);
    std::vector<std::int64_t> seen(out.numel());
    std::vector<std::int64_t> best(out.numel());
    const std::vector<std::int64_t> targets = positions_of(expand(out, in.shape()));
    std::size_t next = 0;
    for (const std::int64_t position : positions_of(in)) {
      const std::int64_t at = targets[next++] - out.offset();
      const Number value = number_at(in, position);
      Number& total = totals[at];
      if (adds) {
        total = op == "sum" ? total + value : total * value;
      } else if (!std::isnan(total.real()) && !(sign * value.real() <= sign * total.real())) {
        total = value;
        best[at] = seen[at];
      }
      ++seen[at];
    }

    Operands tensors{out, in};
    Scalars attributes;
    if (op.starts_with("arg")) {
      tensors = {out, random_bytes(random, shape, DType::int64), in};
      const auto dim = std::mismatch(shape.begin(), shape.end(), in.shape().begin()).first;
      attributes.emplace_back(dim == shape.end() ? 0 : dim - shape.begin());
    }
    tensors = run(op, tensors, attributes);
    for (std::int64_t i = 0; i < out.numel(); ++i) {
      const auto where = [&] { return detail::concat(op, " to ", shape, ", ", i, " of ", in); };
      ASSERT_PRED2(is_same_number, number_at(tensors[0], out.offset() + i), totals[i]) << where();
      if (tensors.size() == 3) {
        ASSERT_EQ(tensors[1].data<std::int64_t>()[i], best[i]) << where();
      }
    }
  }

  Random random{1};
  bool counting = false;
  Simulator::Tally tally;
};

INSTANTIATE_TEST_SUITE_P(, CudaCompute, testing::Bool(),
                         [](const auto& where) { return where.param ? "cuda" : "simulated"; });

TEST_P(CudaCompute, MapEveryOpAndDTypeInAnyLayout) {
  for (std::size_t op = 0; op < detail::kElementOps.size(); ++op) {
    for (const DType dtype : dtypes_among(detail::kElementOps[op].kinds)) {
      const Dims shape = random_shape(random, 1200);
      for (const bool dense : {false, true}) {
        check_map(static_cast<ElementOp>(op), dtype, [&](DType own, bool is_input) {
          return dense ? empty({203}, own) : random_tensor(random, shape, own, is_input);
        });
      }
    }
  }
}

TEST_P(CudaCompute, MapTransposedInputsAcrossTiles) {
  for (const DType dtype : dtypes_among(detail::kAllKinds)) {
    for (const ElementOp op : {ElementOp::add, ElementOp::ne, ElementOp::where, ElementOp::clamp}) {
      if ((detail::info_of(op).kinds & detail::kind_of(dtype)) == 0) continue;
      const Dims shape{random.between(8, 140), random.between(1, 2), random.between(8, 140)};
      check_map(op, dtype, [&](DType own, bool is_input) {
        if (!is_input || random.one_in(4)) return empty(shape, own);
        const DenseTensor x = transpose(empty({shape[2], shape[1], shape[0]}, own));
        return random.one_in(4) ? flip(x, {random.between(0, 2)}) : x;
      });
    }
  }
}

// Speed cannot be measured in the simulator, but what it rests on can be counted.
TEST_P(CudaCompute, CommonOpsMoveWordsAndHardlyConflict) {
  counting = true;
  for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
    for (const int transposed : {0, 1, 2}) {
      int made = 0;
      check_map(ElementOp::add, dtype, [&](DType own, bool /*is_input*/) {
        return 3 - made++ <= transposed ? transpose(empty({128, 64}, own)) : empty({64, 128}, own);
      });
      EXPECT_EQ(tally.word_bytes, tally.bytes);
      EXPECT_LE(tally.shared_passes, 2 * tally.fewest_shared_passes);
    }
    for (const Dims& shape : {Dims{1, 1}, Dims{1, 256}, Dims{256, 1}}) {
      check_reduce("sum", to_reduce("sum", empty({256, 256}, dtype)), shape);
      EXPECT_GE(tally.word_bytes, 0.95 * tally.bytes);
    }
  }
}

constexpr std::array<std::string_view, 6> kReductions{"sum",  "prod",   "amax",
                                                      "amin", "argmax", "argmin"};

TEST_P(CudaCompute, ReduceAnyDimsOfAnyLayout) {
  for (const std::string_view op : kReductions) {
    const bool is_arg = op.starts_with("arg");
    for (const DType dtype : dtypes_among(op[0] == 'a' ? detail::kOrdered : detail::kAllKinds)) {
      for (int i = 0; i < 6; ++i) {
        Dims shape = random_shape(random, 3000);
        if (shape.empty()) shape.push_back(1);
        const std::int64_t one = random.between(0, shape.ndim() - 1);
        Dims kept = shape;
        for (int d = 0; d < shape.ndim(); ++d) {
          if (is_arg && shape[d] == 0) kept[d] = shape[d] = 2;
          if (shape[d] == 0 || (is_arg ? d == one : random.one_in(2))) kept[d] = 1;
        }
        if (!is_arg && i == 0) std::tie(shape[one], kept[one]) = std::pair(0, 1);
        check_reduce(op, to_reduce(op, random_tensor(random, shape, dtype, true)), kept);
      }
    }
  }
}

TEST_P(CudaCompute, ReduceLongDimsInChunks) {
  const std::vector<DType> dtypes = dtypes_among(detail::kOrdered);
  for (int i = 0; i < 60; ++i) {
    const std::string_view op = kReductions[i % 6];
    const std::int64_t length = random.between(9000, 14000);
    const std::int64_t width = random.between(1, 6);
    const DenseTensor x =
        empty(random.one_in(2) ? Dims{length, width} : Dims{width, length}, dtypes[i / 6]);
    check_reduce(op, to_reduce(op, x), x.size(0) == length ? Dims{1, width} : Dims{width, 1});
    EXPECT_TRUE(on_gpu() || tally.launches == 2);
  }
  check_reduce("argmin", to_reduce("argmin", empty({300, 200}, DType::float32)), {1, 200});
  check_reduce("argmax", to_reduce("argmax", empty({550000, 2}, DType::int8)), {1, 2});
  EXPECT_TRUE(on_gpu() || tally.launches == 3);
}

TEST_P(CudaCompute, SumsHaveTheSameBitsAtAnyAddress) {
  const DenseTensor values = filled_from(random, empty({20000}), {0.1, -1e3, 1e3 / 3, 1e-3});
  for (const Dims& kept : {Dims{1, 1}, Dims{1, 40}, Dims{500, 1}}) {
    const DenseTensor out = empty(kept);
    const DenseTensor expected = run("sum", {out, view(values, {500, 40})})[0];
    const DenseTensor moved = narrow(empty({20001}), 0, 1, 20000);
    std::memcpy(moved.raw_data(), values.raw_data(), values.nbytes());
    EXPECT_TRUE(same_storage(run("sum", {out, view(moved, {500, 40})})[0], expected));
  }
}

TEST(CudaReduceGrid, FillsAGpuWithThreadsOfBoundedWork) {
  for (int log_width = 0; log_width <= 33; ++log_width) {
    const std::int64_t width = std::int64_t{1} << log_width;
    const std::int64_t length = (std::int64_t{1} << 33) / width + 1;
    const DenseTensor x(Storage(), DType::float32, {length, width}, {width, 1});
    for (const Dims& kept : {Dims{1, 1}, Dims{1, width}, Dims{length, 1}}) {
      const detail::cuda::ReduceGrid grid(kept, x, 4);
      EXPECT_GE(grid.slots.count() << grid.way_bits, 200000) << to_string(x);
      EXPECT_LE(grid.chunk_steps >> grid.way_bits, 256);
      EXPECT_LE(grid.slots.count() / grid.slots_per_block(), INT32_MAX);
      EXPECT_GE(grid.chunks * grid.chunk_steps, grid.steps.count());
    }
  }
}

TEST_P(CudaCompute, CreateTheBitsThatTheCpuDoes) {
  for (int i = 0; i < 80; ++i) {
    const std::vector<DType> dtypes = dtypes_among(i % 2 == 0 ? detail::kFloats : detail::kReals);
    const DType dtype = dtypes[i / 2 % dtypes.size()];
    const std::int64_t first = random.one_in(2) ? 8 : random.between(0, std::int64_t{1} << 36);
    const Dims shape = i % 2 == 0 ? random_shape(random, 2000) : Dims{random.between(1, 600)};
    const DenseTensor out = random_bytes(random, shape, dtype);
    if (out.numel() == 0) continue;
    Scalars attributes{random.bits(), first};
    for (int d = 0; d < shape.ndim(); ++d) {
      const bool runs_on = d + 1 == shape.ndim() && !random.one_in(4);
      attributes.emplace_back(runs_on ? 1 : random.between(2, 5000));
    }
    if (i % 2 != 0) {
      attributes = random.one_in(2) ? Scalars{-3.5, 0.1, first}
                                    : Scalars{std::int64_t{5}, std::int64_t{-3}, first};
    }
    const std::string_view op = i % 2 != 0 ? "arange" : random.one_in(2) ? "rand" : "randn";
    EXPECT_TRUE(same_storage(run(op, {out}, attributes)[0], on_cpu(op, {out}, attributes)))
        << op << " of " << to_string(out);
  }
}

// Without a GPU, tests/gpu/cublas_test.cpp checks the calls of cuBLAS.
TEST_P(CudaCompute, MultiplyMatricesInAnyForm) {
  for (const DType dtype : dtypes_among(on_gpu() ? detail::kNumbers : detail::kIntegers)) {
    for (int i = 0; i < 20; ++i) {
      const MatmulCase product(random, dtype, on_gpu() ? 50 : 9);
      ASSERT_TRUE(product.is_right(run("matmul", {product.out, product.a, product.b})[0]));
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
