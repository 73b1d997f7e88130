// The built-in kernels against plain index loops.

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>

#include <sys/mman.h>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/checksum.h>
#include <stridemesh/transform/call_kernel.h>
#include <stridemesh/transform/creation.h>

#include "kernels/strided.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using Positions = std::vector<std::int64_t>;

class Builtins : public OnEachDevice {};
STRIDEMESH_ON_EACH_DEVICE(Builtins);

void put(const DenseTensor& x, std::int64_t position, const Scalar& value) {
  std::memcpy(element_at(x, position), value.to(x.dtype()).data(), element_size(x.dtype()));
}

Scalar get(const DenseTensor& x, std::int64_t position) {
  return {x.dtype(), element_at(x, position)};
}

/// Copies or casts on `device`, then does the same to the host tensor `out` by an index loop.
testing::AssertionResult copies_right(const DenseTensor& out, const DenseTensor& in,
                                      Device device) {
  const DenseTensor actual = copy_(with_storage_on(out, device), with_storage_on(in, device));
  const Positions to = positions_of(out);
  const Positions from = positions_of(in);
  const bool casts = out.dtype() != in.dtype();
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (casts) {
      put(out, to[i], get(in, from[i]));
    } else {
      std::memcpy(element_at(out, to[i]), element_at(in, from[i]), element_size(in.dtype()));
    }
  }
  return same_storage(actual, out, casts) << ", from " << to_string(in);
}

TEST_P(Builtins, CopyAnyLayout) {
  for_each_engine(device(), [](Random& random) {
    for (int i = 0; i < 400; ++i) {
      const Dims shape = random_shape(random, i % 16 == 0 ? 100000 : 8000);
      const DType dtype = random.dtype();
      const DenseTensor out = random_tensor(random, shape, dtype, false);
      ASSERT_TRUE(copies_right(out, random_tensor(random, shape, dtype, true), device()));
    }
  });
}

TEST_P(Builtins, CopyBetweenPlanesAndPackedGroups) {
  for_each_engine(device(), [](Random& random) {
    for (const DType dtype :
         {DType::uint8, DType::int16, DType::float32, DType::int64, DType::complex128}) {
      for (std::int64_t ways = 1; ways <= 5; ++ways) {
        for (std::int64_t used = 1; used <= ways; ++used) {
          const std::int64_t count = random.between(1, 1500);
          DenseTensor packed =
              narrow(random_bytes(random, {count, ways}, dtype), 1, ways - used, used);
          if (random.one_in(3)) packed = flip(packed, {1});
          const auto planes = [&] { return transpose(random_bytes(random, {used, count}, dtype)); };
          ASSERT_TRUE(copies_right(planes(), packed, device()));
          ASSERT_TRUE(copies_right(packed, planes(), device()));
        }
      }
    }
  });
}

/// Up to three short dims, which may be trimmed, flipped and permuted, inside a long one.
DenseTensor fine_pattern(Random& random, const DenseTensor& elements) {
  Dims shape{1};
  const std::int64_t longest = random.one_in(2) ? 5 : 20;
  for (std::int64_t n = random.between(1, 3); n > 0; --n) {
    shape.push_back(random.between(2, shape.product() > 40 ? 3 : longest));
  }
  shape[0] = elements.numel() / shape.product();
  const std::int64_t start = random.one_in(2) ? 0 : elements.numel() - shape.product();
  DenseTensor x = view(narrow(elements, 0, start, shape.product()), shape);
  for (int d = 0; d < x.ndim(); ++d) {
    if (random.one_in(6)) x = narrow(x, d, random.between(0, 1), x.shape()[d] - 1);
    if (random.one_in(5)) x = flip(x, {d});
  }
  Dims order = random.permutation(x.ndim());
  if (!random.one_in(3)) std::iter_swap(order.begin(), std::ranges::find(order, 0));
  return permute(x, order);
}

constexpr std::array kOneOfEachSize{DType::uint8, DType::int16, DType::float32, DType::int64,
                                    DType::complex128};

TEST_P(Builtins, CopyPatternsFinerThanAVector) {
  for_each_engine(device(), [](Random& random) {
    for (int i = 0; i < 60; ++i) {
      const DType dtype = kOneOfEachSize[i % kOneOfEachSize.size()];
      const DenseTensor x =
          fine_pattern(random, random_bytes(random, {random.between(3000, 6000)}, dtype));
      ASSERT_TRUE(copies_right(random_bytes(random, x.shape(), dtype), x, device()));
      ASSERT_TRUE(copies_right(x, random_bytes(random, x.shape(), dtype), device()));
    }
  });
}

TEST_P(Builtins, TransposeIntoRowsThatStartAlikeWithinALine) {
  for_each_engine(device(), [](Random& random) {
    for (const DType dtype : kOneOfEachSize) {
      const std::int64_t line = 64 / element_size(dtype);
      const std::int64_t rows = random.between(line, line + 9);
      const std::int64_t width = random.between(16 * line, 17 * line);
      const DenseTensor out =
          narrow(random_bytes(random, {rows, 18 * line}, dtype), 1, random.between(0, line), width);
      DenseTensor in = transpose(random_bytes(random, {width, rows}, dtype));
      if (random.one_in(2)) in = flip(in, {random.between(0, 1)});
      ASSERT_TRUE(copies_right(out, in, device()));
    }
  });
}

TEST_P(Builtins, CopyLargeViewsBothWays) {
  Random random(2);
  const auto base = [&](const Dims& shape) { return random_bytes(random, shape, DType::float64); };
  for (const DenseTensor& x :
       {transpose(base({1031, 1033})), transpose(base({12, 10, 12, 8, 10, 11})),
        permute(base({1030, 32, 32}), {1, 0, 2}),
        base({1030, 1031})[{Slice(), Slice({}, 2, -1)}]}) {
    EXPECT_TRUE(copies_right(base(x.shape()), x, device()));
    EXPECT_TRUE(copies_right(x, base(x.shape()), device()));
  }
}

TEST_P(Builtins, TransposeIntoRowsThatShareCacheSets) {
  Random random(3);
  for (const DType dtype : {DType::uint8, DType::int16, DType::float32, DType::int64}) {
    const std::int64_t width = random.between(600, 1024);
    const DenseTensor rows = narrow(random_bytes(random, {137, 1024}, dtype), 1, 0, width);
    EXPECT_TRUE(copies_right(rows, transpose(random_bytes(random, {width, 137}, dtype)), device()));
  }
}

TEST_P(Builtins, CastEveryPairOfDTypes) {
  for_each_engine(device(), [](Random& random) {
    for (const DType to : kAllDTypes) {
      for (const DType from : kAllDTypes) {
        const Dims shape = random_shape(random, random.one_in(40) ? 50000 : 2000);
        const DenseTensor in = random_tensor(random, shape, from, true);
        for (const std::int64_t position : positions_of(in)) {
          // Random bits alone are seldom small numbers.
          if (random.one_in(2))
            put(in, position, static_cast<double>(random.between(-1200, 1200)) / 4);
        }
        ASSERT_TRUE(copies_right(random_tensor(random, shape, to, false), in, device()));
      }
    }
  });
}

TEST_P(Builtins, CastLongRunsOfFloatsThatMostlyFitInt32) {
  Random random(3);
  for (const DType from : {DType::float32, DType::float64}) {
    const DenseTensor in = empty({1500}, from);
    for (std::int64_t i = 0; i < in.numel(); ++i) {
      put(in, i, std::ldexp(random.between(-999, 999), random.between(-12, 21)));
    }
    put(in, 300, 0x1p31);
    put(in, 600, std::nan(""));
    put(in, 900, -0x1p31 - 512);
    for (const DType to : kAllDTypes) {
      EXPECT_TRUE(copies_right(random_bytes(random, in.shape(), to), in, device()));
    }
  }
}

TEST_P(Builtins, FillAnyLayout) {
  for_each_engine(device(), [](Random& random) {
    for (int i = 0; i < 100; ++i) {
      const DType dtype = random.dtype();
      const DenseTensor out = random_tensor(random, random_shape(random, 30000), dtype, false);
      const Scalar value = get(random_bytes(random, {1}, dtype), 0);
      const DenseTensor actual = fill_(with_storage_on(out, device()), value);
      for (const std::int64_t position : positions_of(out)) put(out, position, value);
      ASSERT_TRUE(same_storage(actual, out));
    }
  });
}

template <class T>
Scalar reduced_as(ReduceOp op, const Scalar& left, const Scalar& right) {
  const T a = left.to<T>();
  const T b = right.to<T>();
  if (op == ReduceOp::sum) return a + b;
  if (op == ReduceOp::prod) return a * b;
  if constexpr (std::is_arithmetic_v<T>) {
    if (std::isnan(static_cast<double>(b))) return b;
    return op == ReduceOp::max ? std::max(a, b) : std::min(a, b);
  }
  throw std::logic_error("complex numbers have no order");
}

Scalar reduced(ReduceOp op, const Scalar& a, const Scalar& b) {
  const DType dtype = a.dtype();
  if (is_complex(dtype)) return reduced_as<std::complex<double>>(op, a, b);
  if (dtype == DType::float64) return reduced_as<double>(op, a, b);
  if (is_floating_point(dtype)) return reduced_as<float>(op, a, b);
  const bool compares_signed = dtype >= DType::int8 && (op == ReduceOp::max || op == ReduceOp::min);
  return compares_signed ? reduced_as<std::int64_t>(op, a, b) : reduced_as<std::uint64_t>(op, a, b);
}

void check_combine(Random& random, DType dtype, ReduceOp op, Device device) {
  const Dims shape = random_shape(random, random.one_in(20) ? 50000 : 3000);
  const int aliased =
      static_cast<int>(random.between(0, 2));  // Which input, if any, is the output.
  std::vector<DenseTensor> host;
  std::vector<DenseTensor> args;
  for (int k = 0; k < 3; ++k) {
    const bool is_output = k > 0 && k == aliased;
    host.push_back(is_output ? host[0] : random_tensor(random, shape, dtype, k > 0));
    for (const std::int64_t position : is_output ? Positions() : positions_of(host[k])) {
      // Products of small parts are exact, with fused multiply-adds or without.
      const auto part = [&] { return static_cast<double>(random.between(1, 99)); };
      if (is_complex(dtype)) put(host[k], position, std::complex(part(), -part()));
      if (dtype == DType::bool_ && random.one_in(2)) put(host[k], position, false);
    }
    args.push_back(is_output ? args[0] : with_storage_on(host[k], device));
  }
  detail::combine_into(args[0], args[1], args[2], op);
  const std::array at{positions_of(host[0]), positions_of(host[1]), positions_of(host[2])};
  for (std::size_t i = 0; i < at[0].size(); ++i) {
    put(host[0], at[0][i], reduced(op, get(host[1], at[1][i]), get(host[2], at[2][i])));
  }
  EXPECT_TRUE(same_storage(args[0], host[0], true))
      << detail::concat(op, " of ", host[1], " and ", host[2]);
}

TEST_P(Builtins, CombineEveryDTypeAndOp) {
  for_each_engine(device(), [](Random& random) {
    for (const DType dtype : kAllDTypes) {
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::prod, ReduceOp::max, ReduceOp::min}) {
        if (is_complex(dtype) && (op == ReduceOp::max || op == ReduceOp::min)) continue;
        check_combine(random, dtype, op, device());
        check_combine(random, dtype, op, device());
      }
    }
  });
}

TEST_P(Builtins, MaxAndMinKeepNanFromEitherSide) {
  std::vector<float> values(38, 1);
  for (std::size_t i = 0; i < values.size(); i += 2) values[i] = NAN;
  for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
    const DenseTensor a = to(to(from_vector(values), dtype), device());
    for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
      const DenseTensor out = zeros(a.shape(), dtype, device());
      detail::combine_into(out, a, flip(a, {0}), op);
      for (const float value : to_vector<float>(out)) EXPECT_TRUE(std::isnan(value));
    }
  }
}

TEST_P(Builtins, ChecksumCoversTheElementsInRowMajorOrder) {
  for_each_engine(device(), [](Random& random) {
    for (int i = 0; i < 20; ++i) {
      const DenseTensor x =
          random_tensor(random, random_shape(random, 30000), random.dtype(), true);
      std::uint64_t expected = 0;
      std::uint64_t count = 0;
      for (const std::int64_t position : positions_of(x)) {
        for (std::int64_t b = 0; b < element_size(x.dtype()); ++b) {
          expected +=
              detail::checksum_term(count++, static_cast<std::uint8_t>(element_at(x, position)[b]));
        }
      }
      const DenseTensor sum = full({1}, 7, DType::uint64, device());
      call_kernel("checksum", {with_storage_on(x, device()), sum});
      ASSERT_EQ(item(sum).to<std::uint64_t>(), expected) << to_string(x);
    }
  });
}

/// Address space that costs nothing until it is touched. Pages on both sides of it fault.
DenseTensor untouched_bytes(std::int64_t count) {
  constexpr std::int64_t kFence = 1 << 16;
  const std::int64_t total = count + 2 * kFence;
  void* map = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (map == MAP_FAILED) throw std::bad_alloc();
  std::byte* data = static_cast<std::byte*>(map) + kFence;
  if (mprotect(data, count, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return from_blob(data, DType::uint8, {count}, std::nullopt, Device::cpu(),
                   std::shared_ptr<void>(map, [total](void* start) { munmap(start, total); }));
}

TEST(CpuKernels, ReachPast2To31) {
  const DenseTensor bytes = untouched_bytes((std::int64_t{1} << 31) + 16);
  constexpr std::int64_t kStep = (1 << 30) + 4;
  for (int i = 0; i < 3; ++i) bytes.data<std::uint8_t>()[i * kStep] = i + 1;
  const DenseTensor x = bytes[Slice({}, {}, kStep)];
  EXPECT_EQ(to_vector<int>(contiguous(x)), (std::vector{1, 2, 3}));
  copy_(flip(x, {0}), from_vector<int>({4, 5, 6}));
  detail::combine_into(x, x, x, ReduceOp::sum);
  EXPECT_EQ(bytes.data<std::uint8_t>()[2 * kStep], 8);
}

TEST(CpuKernels, TileRowsThatLieGigabytesApart) {
  const DenseTensor far =
      as_strided(untouched_bytes(std::int64_t{5} << 30), {40, 5000}, {1 << 27, 1});
  Random random(3);
  const DenseTensor values = random_bytes(random, {5000, 40}, DType::uint8);
  copy_(far, transpose(values));
  EXPECT_EQ(far.data<std::uint8_t>()[(std::int64_t{39} << 27) + 7],
            values.data<std::uint8_t>()[7 * 40 + 39]);
  EXPECT_TRUE(same_storage(contiguous(transpose(far)), values));
}

TEST(CpuKernels, ReadNothingOutsideTheView) {
  constexpr std::int64_t kBytes = 1 << 16;
  const DenseTensor bytes = fill_(untouched_bytes(kBytes), 1);
  for_each_simd_target([&] {
    for (const DType dtype : {DType::uint8, DType::uint16, DType::uint32, DType::uint64}) {
      const DenseTensor all = view(bytes, dtype);
      for (const std::int64_t step : {-4, -2, -1, 2, 3, 4}) {
        // Whole vectors that end at the last element, or start at the first.
        const DenseTensor x = all[Slice(step > 0 ? -63 * step - 1 : -63 * step, {}, step)];
        EXPECT_EQ(to_vector<std::uint8_t>(clone(x)), std::vector<std::uint8_t>(64, 1));
      }
    }
  });
}

TEST(CpuKernels, ShuffleNothingOutsideTheView) {
  constexpr std::int64_t kBytes = 1 << 16;
  Random random(4);
  const DenseTensor bytes =
      copy_(untouched_bytes(kBytes), random_bytes(random, {kBytes}, DType::uint8));
  for_each_simd_target([&] {
    for (int i = 0; i < 40; ++i) {
      const DType dtype = kOneOfEachSize[i % kOneOfEachSize.size()];
      const DenseTensor all = view(bytes, dtype);
      const DenseTensor x =
          fine_pattern(random, narrow(all, 0, random.one_in(2) ? 0 : all.numel() - 3000, 3000));
      const DenseTensor copied = copy_(empty(x.shape(), dtype), x);
      const Positions from = positions_of(x);
      for (std::int64_t k = 0; k < std::ssize(from); ++k) {
        ASSERT_EQ(std::memcmp(element_at(copied, k), element_at(x, from[k]), element_size(dtype)),
                  0);
      }
    }
  });
}

}  // namespace
}  // namespace stridemesh::test
