#include <algorithm>

#include <sys/mman.h>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/cuda/copy.h>

#include "emulator/simulator.h"
#include "kernels/strided.h"

namespace stridemesh::test {
namespace {

namespace cuda = detail::cuda;

/// Bytes that take memory only where they are touched.
DenseTensor sparse_bytes(std::int64_t count) {
  void* data = mmap(nullptr, count, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return from_blob(data, DType::uint8, {count}, std::nullopt, {},
                   {data, [count](void* mapped) { munmap(mapped, count); }});
}

TEST(CudaIndexing, DivisionIsExactUpTo2To31) {
  Random random(1);
  for (int i = 0; i < 200000; ++i) {
    const std::int64_t power = std::int64_t{1} << random.between(0, 31);
    const std::int64_t divisor = std::clamp<std::int64_t>(
        random.one_in(2) ? power + random.between(-1, 1) : random.between(1, power), 1, INT32_MAX);
    const std::int64_t multiple = random.between(1, INT32_MAX / divisor) * divisor;
    for (const std::int64_t dividend : {multiple - 1, multiple, std::int64_t{INT32_MAX}}) {
      auto quotient = static_cast<std::uint32_t>(dividend);
      ASSERT_EQ(cuda::Divisor(divisor).take(quotient), dividend % divisor);
      ASSERT_EQ(quotient, dividend / divisor) << dividend << " / " << divisor;
    }
  }
}

TEST(CudaIndexing, AWideNestCountsPast2To31) {
  Random random(1);
  for (int i = 0; i < 2000; ++i) {
    const std::int64_t inner = random.between(1, std::int64_t{1} << random.between(1, 34));
    const std::int64_t outer = random.between(1, 1 << 20);
    cuda::WideNest<2> nest;
    nest.add({inner, {1, 0}});
    nest.add({outer, {0, -1}});
    ASSERT_EQ(nest.count(), inner * outer);
    const std::int64_t index = random.between(0, nest.count() - 1);
    ASSERT_EQ(nest.at(index).of[0], index % inner);
    ASSERT_EQ(nest.at(index).of[1], -(index / inner));
  }
}

TEST(CudaIndexing, OffsetsReachPast4GiB) {
  constexpr std::int64_t kFar = (std::int64_t{1} << 27) + 3;
  const DenseTensor far = sparse_bytes(40 * kFar);
  Random random(2);
  // Rows, a transpose, planes, a tile of elements and single elements.
  for (const auto& [shape, strides] : std::vector<std::pair<Dims, Dims>>{{{40, 100}, {kFar, 1}},
                                                                         {{100, 40}, {1, kFar}},
                                                                         {{900, 3}, {1, 19 * kFar}},
                                                                         {{100, 40}, {2, kFar}},
                                                                         {{40, 5}, {kFar, 7}}}) {
    const DenseTensor spread = as_strided(far, shape, strides);
    const DenseTensor source = view(narrow(sparse_bytes(4096), 0, 0, shape.product()), shape);
    const DenseTensor back = view(narrow(sparse_bytes(4096), 0, 0, shape.product()), shape);
    std::generate_n(source.data<std::uint8_t>(), source.numel(), [&] { return random.bits(); });
    for (const auto& pair : {std::array{spread, source}, std::array{back, spread}}) {
      Simulator simulator(pair);
      cuda::launch_copy(pair[0], pair[1], simulator);
    }
    EXPECT_TRUE(same_storage(back, source)) << to_string(spread);
    EXPECT_EQ(*element_at(spread, positions_of(spread).back()),
              source.raw_data()[source.numel() - 1]);
  }
}

struct GridRecorder {
  std::int64_t max_elements = cuda::kMaxElementsPerLaunch;
  std::vector<std::int64_t> grids;

  template <class Body>
  void operator()(const Body& body) {
    grids.push_back(body.blocks);
  }
};

TEST(CudaIndexing, HugeCopiesAreSplitSoThatItemsFitIn31Bits) {
  constexpr std::int64_t kCount = std::int64_t{33} << 28;
  const DenseTensor base = sparse_bytes(kCount);
  for (const DenseTensor& in :
       {base, transpose(view(base, {-1, 1 << 16})), transpose(view(base, {-1, 3})),
        flip(view(base, {-1, 33}), {1}), flip(view(base, {-1, 3}), {1})}) {
    GridRecorder recorder;
    cuda::launch_copy(view(sparse_bytes(kCount), in.shape()), in, recorder);
    EXPECT_GT(recorder.grids.size(), 8U);
    for (const std::int64_t blocks : recorder.grids) {
      EXPECT_GT(blocks, 0);
      EXPECT_LE(blocks * cuda::kItemsPerBlock, INT32_MAX);
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
