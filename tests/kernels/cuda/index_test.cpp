// The indexing kernels of each back end against index loops. CUDA's also run in the simulator.

#include <algorithm>
#include <cstring>
#include <numeric>

#include <stridemesh/kernels/cuda/index_rows.h>
#include <stridemesh/transform/creation.h>

#include "emulator/simulator.h"
#include "kernels/strided.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

namespace cuda = detail::cuda;
using Ints = std::vector<std::int64_t>;
using Tensors = std::vector<DenseTensor>;
using Attributes = std::vector<Scalar>;

/// The simulator lets kernels write to one span, so the output and all scratch lie in one arena.
class SimulatedGpu {
 public:
  SimulatedGpu(std::string_view op, Tensors tensors, const Attributes& attributes)
      : tensors_(std::move(tensors)) {
    const DenseTensor out = tensors_[0];
    const Storage copy = scratch(out.storage().nbytes());
    std::copy_n(out.storage().data(), copy.nbytes(), copy.data());
    tensors_[0] = DenseTensor(copy, out.dtype(), out.shape(), out.strides(), out.offset());
    launch(op, attributes);
    std::copy_n(copy.data(), copy.nbytes(), out.storage().data());
  }

  template <class Body>
  void operator()(const Body& body) {
    Tensors spans = tensors_;
    spans[0] = narrow(arena_, 0, 0, used_);
    Simulator simulator(spans);
    simulator(body);
    word_bytes += simulator.tally.word_bytes;
  }

  Storage scratch(std::int64_t bytes) {
    used_ = detail::ceil_div(used_, 64) * 64 + bytes;
    return Storage::borrow(narrow(arena_, 0, used_ - bytes, bytes).raw_data(), bytes);
  }

  cuda::SortedKeys sort(const DenseTensor& keys, const DenseTensor& positions, int bits) {
    const Ints given = to_vector<std::int64_t>(keys);
    Ints order = to_vector<std::int64_t>(positions);
    const std::int64_t mask = (std::int64_t{1} << bits) - 1;
    std::stable_sort(order.begin(), order.end(),
                     [&](auto a, auto b) { return (given[a] & mask) < (given[b] & mask); });
    Ints sorted;
    for (const std::int64_t position : order) sorted.push_back(given[position]);
    const auto keep = [&](const Ints& list) {
      return copy_({scratch(keys.nbytes()), DType::int64, keys.shape(), {1}}, from_vector(list));
    };
    return {keep(sorted), keep(order)};
  }

  std::int64_t word_bytes = 0;

 private:
  void launch(std::string_view op, const Attributes& attributes) {
    if (op == "index_get" || op == "index_put") {
      const auto written = op == "index_get" ? detail::Written::rows : detail::Written::table;
      cuda::launch_move_rows(written, tensors_, attributes, *this);
    } else if (op == "index_add") {
      cuda::launch_add_rows(tensors_, attributes, *this);
    } else if (op == "index_keys") {
      cuda::launch_on_lists<cuda::ExtendKey>(tensors_, attributes, *this);
    } else if (op == "index_digits") {
      cuda::launch_on_lists<cuda::TakeDigit>(tensors_, attributes, *this);
    } else {
      cuda::launch_mask(tensors_, *this);
    }
  }

  Tensors tensors_;
  DenseTensor arena_ = empty({16 << 20}, DType::uint8);
  std::int64_t used_ = 0;
};

/// The parameter is the device, and the test device stands for the simulator.
class IndexKernels : public OnEachDevice {
 protected:
  /// Returns the first tensor as the kernel leaves it, on a copy of its storage.
  static DenseTensor run(std::string_view op, Tensors tensors, const Attributes& attributes = {}) {
    const Device on = GetParam() == DeviceType::custom ? Device::cpu() : device();
    for (DenseTensor& x : tensors) x = with_storage_on(x, on);
    if (GetParam() == DeviceType::custom) {
      SimulatedGpu(op, tensors, attributes);
    } else {
      find_kernel(op, on.type, tensors[0].dtype()).function(tensors, attributes);
    }
    return with_storage_on(tensors[0], Device::cpu());
  }
};
STRIDEMESH_ON_EACH_DEVICE(IndexKernels);

struct RowCase {
  DenseTensor table;
  DenseTensor rows;
  Ints keys;
  int key_dims;
  std::int64_t width;

  RowCase(Random& random, DType dtype, bool writes_table) {
    const auto sizes = [&](std::int64_t dims, std::int64_t most) {
      Ints shape(dims);
      for (std::int64_t& size : shape) size = random.between(1, most);
      return shape;
    };
    Ints indexed = sizes(random.between(0, 2), 4);
    Ints items = random.one_in(3) ? sizes(1, 300) : sizes(random.between(0, 2), 5);
    const Ints row =
        random.one_in(4) ? Ints{64 * random.between(1, 2)} : sizes(random.between(0, 2), 4);
    key_dims = static_cast<int>(indexed.size());
    width = Dims(row).product();
    keys.resize(Dims(items).product());
    const std::int64_t last = Dims(indexed).product() - 1;
    for (std::int64_t& key : keys) key = random.one_in(2) ? last : random.between(-1, last);
    indexed.insert(indexed.end(), row.begin(), row.end());
    items.insert(items.end(), row.begin(), row.end());
    const bool is_dense = random.one_in(3);
    table = is_dense ? random_bytes(random, indexed, dtype)
                     : random_tensor(random, indexed, dtype, !writes_table);
    rows = is_dense ? random_bytes(random, items, dtype)
                    : random_tensor(random, items, dtype, writes_table);
  }
};

TEST_P(IndexKernels, GetAndPutMoveBytes) {
  for_each_engine(device(), [](Random& random) {
    for (int i = 0; i < 80; ++i) {
      const bool puts = i % 2 == 1;
      const RowCase c(random, random.dtype(), puts);
      const DenseTensor expected = with_storage_on(puts ? c.table : c.rows, Device::cpu());
      const Ints in_table = positions_of(c.table);
      const Ints in_rows = positions_of(c.rows);
      const auto size = static_cast<std::size_t>(element_size(c.table.dtype()));
      for (std::int64_t j = 0; j < std::ssize(in_rows); ++j) {
        const std::int64_t key = c.keys[j / c.width];
        if (key < 0) {
          if (!puts) std::memset(element_at(expected, in_rows[j]), 0, size);
          continue;
        }
        const std::int64_t at = in_table[key * c.width + j % c.width];
        std::memcpy(element_at(expected, puts ? at : in_rows[j]),
                    puts ? element_at(c.rows, in_rows[j]) : element_at(c.table, at), size);
      }
      const DenseTensor keys = from_vector(c.keys);
      ASSERT_TRUE(same_storage(puts ? run("index_put", {c.table, c.rows, keys}, {c.key_dims})
                                    : run("index_get", {c.rows, c.table, keys}, {c.key_dims}),
                               expected))
          << to_string(c.table) << to_string(c.rows);
    }
  });
}

// Small integers add up exactly in any order, so only the one rounding at the end shows.
TEST_P(IndexKernels, AddSumsEveryRepeatAndRoundsOnce) {
  for_each_engine(device(), [](Random& random) {
    for (const DType dtype : kAllDTypes) {
      for (int i = 0; i < 4; ++i) {
        const RowCase c(random, dtype, true);
        for (const DenseTensor& x : {c.table, c.rows}) {
          for (const std::int64_t at : positions_of(x)) {
            std::memcpy(element_at(x, at), Scalar(random.between(1, 2)).to(dtype).data(),
                        element_size(dtype));
          }
        }
        Ints sums = to_vector<std::int64_t>(c.table);
        const Ints terms = to_vector<std::int64_t>(c.rows);
        for (std::int64_t j = 0; j < std::ssize(terms); ++j) {
          const std::int64_t key = c.keys[j / c.width];
          if (key >= 0) sums[key * c.width + j % c.width] += terms[j];
        }
        const DenseTensor expected =
            copy_(with_storage_on(c.table, Device::cpu()), from_vector(sums, c.table.shape()));
        ASSERT_TRUE(same_storage(
            run("index_add", {c.table, c.rows, from_vector(c.keys)}, {c.key_dims}), expected, true))
            << to_string(c.table) << to_string(c.rows);
      }
    }
  });
}

TEST_P(IndexKernels, MakeKeysAndTakeThemApart) {
  const DenseTensor keys = from_vector(Ints{2, 2, -1, 1, 1, 0});
  const DenseTensor ids = from_vector(Ints{4, -5, 0, 5, -6});
  EXPECT_EQ(to_vector<std::int64_t>(run("index_keys", {keys, ids}, {5, -5})),
            (Ints{14, 10, -1, -1, -1, 1}));
  EXPECT_EQ(to_vector<std::int64_t>(
                run("index_keys", {zeros({2}, DType::int64), ids[Slice(0, 1)]}, {5, 0})),
            (Ints{4, 0}));
  const DenseTensor large = from_vector(Ints{0, 123, 98'765'432'109});
  EXPECT_EQ(to_vector<std::int64_t>(run("index_digits", {empty_like(large), large}, {10, 100})),
            (Ints{0, 12, 10}));
}

TEST_P(IndexKernels, FindWhereAMaskIsSet) {
  Random random(1);
  std::vector<std::uint8_t> bytes(2 * detail::kMaskTile + 37);
  Ints counts(3);
  Ints positions;
  for (std::int64_t i = 0; i < std::ssize(bytes); ++i) {
    if (!random.one_in(3)) continue;
    bytes[i] = random.between(1, 255);
    ++counts[i / detail::kMaskTile];
    positions.push_back(i);
  }
  const DenseTensor mask = view(from_vector(bytes), DType::bool_);
  EXPECT_EQ(to_vector<std::int64_t>(run("mask_counts", {zeros({3}, DType::int64), mask})), counts);
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), std::int64_t{0});
  const DenseTensor out = zeros({std::ssize(positions)}, DType::int64);
  EXPECT_EQ(to_vector<std::int64_t>(run("mask_positions", {out, mask, from_vector(counts)})),
            positions);
}

TEST(CudaIndexKernels, RowsMoveAsWords) {
  const DenseTensor table = zeros({5, 64}, DType::bfloat16);
  const DenseTensor rows = zeros({3, 64}, DType::bfloat16);
  const DenseTensor keys = from_vector(Ints{4, 0, 2});
  EXPECT_EQ(SimulatedGpu("index_get", {rows, table, keys}, {1}).word_bytes, 2 * rows.nbytes());
  EXPECT_EQ(SimulatedGpu("index_put", {table, rows, keys}, {1}).word_bytes, 2 * rows.nbytes());
  EXPECT_EQ(SimulatedGpu("index_add", {table, rows, keys}, {1}).word_bytes, 3 * rows.nbytes());
}

TEST(CudaIndexKernels, DivideBeyond32Bits) {
  constexpr std::int64_t kEdge = std::int64_t{1} << 31;
  const Ints numbers{1, 7, kEdge - 1, kEdge, kEdge + 1, 3 * kEdge + 5, kEdge << 20};
  for (const std::int64_t divisor : numbers) {
    for (const std::int64_t dividend : numbers) {
      std::int64_t quotient = dividend;
      EXPECT_EQ(cuda::WideDivisor(divisor).take(quotient), dividend % divisor);
      EXPECT_EQ(quotient, dividend / divisor);
    }
  }
}

}  // namespace
}  // namespace stridemesh::test
