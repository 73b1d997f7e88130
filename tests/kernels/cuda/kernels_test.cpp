// Each case runs in the simulator and, where there is one, on the GPU.

#include <cstring>
#include <map>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/checksum.h>
#include <stridemesh/kernels/cuda/copy.h>
#include <stridemesh/kernels/cuda/table_writer.h>
#include <stridemesh/kernels/registry.h>

#include "emulator/simulator.h"
#include "kernels/strided.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

namespace cuda = detail::cuda;
using Tensors = std::vector<DenseTensor>;

constexpr std::array kOneOfEachSize{DType::uint8, DType::bfloat16, DType::float32, DType::complex64,
                                    DType::complex128};

/// x on a new storage, with room for whole words at both ends, and moved by `shift` bytes.
DenseTensor rehoused(const DenseTensor& x, std::int64_t shift = 0) {
  constexpr std::int64_t kMargin = 64;
  const std::int64_t bytes = x.storage().nbytes();
  const auto block = std::make_shared<Storage>(Storage::allocate(bytes + 2 * kMargin));
  std::memset(block->data(), 0, block->nbytes());
  std::memcpy(block->data() + kMargin + shift, x.storage().data(), bytes);
  return {Storage::borrow(block->data() + kMargin + shift, bytes, {}, block), x.dtype(), x.shape(),
          x.strides(), x.offset()};
}

/// At any address that the dtype allows.
DenseTensor misaligned(Random& random, const DenseTensor& x) {
  const std::int64_t unit = element_size(x.dtype()) / (is_complex(x.dtype()) ? 2 : 1);
  return rehoused(x, random.one_in(2) ? 0 : random.between(0, 16 / unit) * unit);
}

/// The output as it would be if `write(element, i)` set its i-th element, by a plain index loop.
template <class Write>
DenseTensor expected_from(const DenseTensor& out, const Write& write) {
  DenseTensor expected = rehoused(out);
  std::size_t i = 0;
  for (const std::int64_t position : positions_of(out)) write(element_at(expected, position), i++);
  return expected;
}

template <class T>
std::vector<T> elements_of(const DenseTensor& x) {
  std::vector<T> elements;
  for (const std::int64_t position : positions_of(x)) {
    std::memcpy(&elements.emplace_back(), element_at(x, position), sizeof(T));
  }
  return elements;
}

/// Every float16 and bfloat16, and every upper half of a float32. The ties of float8 lie among
/// those halves, so the lower ones are 0 and its two neighbours.
Tensors inputs_for_float8() {
  const DenseTensor floats = rehoused(empty({std::int64_t{3} << 16}, DType::uint32));
  const DenseTensor halves = rehoused(empty({std::int64_t{1} << 16}, DType::uint16));
  for (std::uint32_t i = 0; i < floats.numel(); ++i) {
    floats.data<std::uint32_t>()[i] = (i / 3 << 16) + i % 3 - 1;
    halves.data<std::uint16_t>()[i / 3] = i / 3;
  }
  return {view(floats, DType::float32), view(halves, DType::float16),
          view(halves, DType::bfloat16)};
}

class CudaKernels : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (on_gpu()) {
      STRIDEMESH_SKIP_WITHOUT_GPU();
    }
  }

  static bool on_gpu() { return GetParam(); }

  /// Runs a kernel on host tensors, of which number `output` is written.
  template <class Launch>
  void run(std::string_view op, Tensors tensors, const std::vector<Scalar>& attributes,
           const Launch& launch, std::size_t output = 0) {
    const DenseTensor out = tensors[output];
    if (on_gpu()) return run_on_gpu(op, tensors, attributes, output);
    std::swap(tensors[0], tensors[output]);
    Simulator simulator(tensors);
    simulator.count_conflicts = count_conflicts;
    if (split_launches && random.one_in(4)) {
      simulator.max_elements = 1 + out.numel() / random.between(2, 5);
    }
    launch(simulator);
    tally = simulator.tally;
    if (op != "checksum") {
      EXPECT_EQ(tally.stored_bytes, out.nbytes()) << "bytes written twice";
    }
  }

  testing::AssertionResult copies(const DenseTensor& out, const DenseTensor& in) {
    const std::vector<std::int64_t> from = positions_of(in);
    const DenseTensor expected = expected_from(out, [&](std::byte* element, std::size_t i) {
      std::memcpy(element, element_at(in, from[i]), element_size(in.dtype()));
    });
    run("copy", {out, in}, {}, [&](Simulator& launch) { cuda::launch_copy(out, in, launch); });
    return same_storage(out, expected) << " from " << to_string(in) << " to " << to_string(out);
  }

  DenseTensor block(const Dims& shape, DType dtype) {
    return misaligned(random, random_bytes(random, shape, dtype));
  }
  DenseTensor strided(const Dims& shape, DType dtype, bool is_input) {
    return misaligned(random, random_tensor(random, shape, dtype, is_input));
  }

  void check_cast(const DenseTensor& out, const DenseTensor& in, bool any_nan = true) {
    const std::vector<std::int64_t> from = positions_of(in);
    const DenseTensor expected = expected_from(out, [&](std::byte* element, std::size_t i) {
      const Scalar value = Scalar(in.dtype(), element_at(in, from[i])).to(out.dtype());
      std::memcpy(element, value.data(), element_size(out.dtype()));
    });
    run("cast", {out, in}, {}, [&](Simulator& launch) { cuda::launch_cast(out, in, launch); });
    EXPECT_TRUE(same_storage(out, expected, any_nan)) << to_string(in) << " to " << to_string(out);
  }

  Random random{1};
  bool split_launches = true;
  bool count_conflicts = false;
  Simulator::Tally tally;

 private:
  static void run_on_gpu(std::string_view op, const Tensors& tensors,
                         const std::vector<Scalar>& attributes, std::size_t output) {
    DeviceBackend& gpu = detail::cuda_backend();
    Tensors moved;
    for (const DenseTensor& x : tensors) {
      const std::int64_t bytes = x.storage().nbytes();
      const detail::Handle memory = gpu.allocate(0, bytes + cuda::kWordBytes);
      auto* data = static_cast<std::byte*>(memory.get()) + cuda::misalignment(x.storage().data());
      gpu.copy_from_host(0, data, x.storage().data(), bytes);
      moved.emplace_back(Storage::borrow(data, bytes, Device::cuda(), memory), x.dtype(), x.shape(),
                         x.strides(), x.offset());
    }
    find_kernel(op, DeviceType::cuda, tensors[0].dtype()).function(moved, attributes);
    const Storage& result = moved[output].storage();
    gpu.copy_to_host(0, tensors[output].storage().data(), result.data(), result.nbytes());
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaKernels, testing::Bool(),
                         [](const auto& where) { return where.param ? "cuda" : "simulated"; });

/// Boxes of host tensors. Each has its target first, and then its values.
class CudaTables : public CudaKernels {
 protected:
  void add(Tensors box, ReduceOp op = ReduceOp::sum) {
    boxes_.push_back(std::move(box));
    ops_.push_back(op);
  }

  /// Runs the boxes as one batch, and compares each target with a plain loop over Scalars.
  void check(std::int64_t most_elements = cuda::TableWriter::kMostElements, bool any_nan = true) {
    Tensors expected;
    for (std::size_t b = 0; b < boxes_.size(); ++b)
      expected.push_back(result_of(boxes_[b], ops_[b]));
    on_gpu() ? launch_on_gpu() : simulate(most_elements);
    for (std::size_t b = 0; b < boxes_.size(); ++b) {
      const Tensors& box = boxes_[b];
      const bool only_moves = box.size() == 2 && box[0].dtype() == box[1].dtype();
      ASSERT_TRUE(same_storage(box[0], expected[b], any_nan && !only_moves))
          << box.size() - 1 << " of " << to_string(box[1]) << " to " << to_string(box[0]);
    }
    boxes_.clear();
    ops_.clear();
  }

 private:
  static DenseTensor result_of(const Tensors& box, ReduceOp op) {
    const DType dtype = box[1].dtype();
    const bool is_narrow = box.size() > 2 && is_floating_point(dtype) && element_size(dtype) < 4;
    const DType carried = is_narrow ? DType::float32 : dtype;
    std::vector<std::vector<std::int64_t>> positions;
    for (const DenseTensor& x : box) positions.push_back(positions_of(x));
    return expected_from(box[0], [&](std::byte* element, std::size_t i) {
      if (box.size() == 2 && dtype == box[0].dtype()) {
        std::memcpy(element, element_at(box[1], positions[1][i]), element_size(dtype));
        return;
      }
      detail::visit_dtype(carried, [&]<class T>(T total) {
        for (std::size_t k = 1; k < box.size(); ++k) {
          T term;
          std::memcpy(&term, Scalar(dtype, element_at(box[k], positions[k][i])).to(carried).data(),
                      sizeof term);
          total = k == 1 ? term : combined(op, total, term);
        }
        const Scalar result =
            Scalar(carried, reinterpret_cast<std::byte*>(&total)).to(dtype).to(box[0].dtype());
        std::memcpy(element, result.data(), element_size(box[0].dtype()));
      });
    });
  }

  template <class T>
  static T combined(ReduceOp op, T a, T b) {
    if constexpr (!detail::kIsComplex<T>) {
      if (op == ReduceOp::max) return detail::combine<ReduceOp::max>(a, b);
      if (op == ReduceOp::min) return detail::combine<ReduceOp::min>(a, b);
    }
    return op == ReduceOp::sum ? detail::combine<ReduceOp::sum>(a, b)
                               : detail::combine<ReduceOp::prod>(a, b);
  }

  /// `place` gives the address of a tensor's storage.
  template <class Place>
  std::vector<detail::BoxOp> batch(const Place& place) const {
    std::vector<detail::BoxOp> ops;
    for (const Tensors& box : boxes_) {
      const Dims& shape = box[0].shape();
      ops.push_back(
          {box[0].dtype(), box[1].dtype(), ops_[ops.size()], {shape.begin(), shape.end()}});
      for (const DenseTensor& x : box) {
        const std::int64_t size = element_size(x.dtype());
        auto& operand = ops.back().operands.emplace_back();
        operand.data = place(x.storage()) + x.offset() * size;
        for (const std::int64_t stride : x.strides()) operand.strides.push_back(stride * size);
      }
    }
    return ops;
  }

  void simulate(std::int64_t most_elements) {
    cuda::TableWriter writer(most_elements);
    writer.add_batch(batch([](const Storage& storage) { return storage.data(); }));
    std::vector<cuda::Word> words = writer.take_table();
    auto* const table = reinterpret_cast<std::byte*>(words.data());
    Tensors tensors;
    std::int64_t written = 0;
    for (const Tensors& box : boxes_) written += tensors.emplace_back(box[0]).nbytes();
    const std::int64_t bytes = std::ssize(words) * cuda::kWordBytes;
    tensors.emplace_back(Storage::borrow(table, bytes), DType::uint8, Dims{bytes}, Dims{1});
    for (const Tensors& box : boxes_) tensors.insert(tensors.end(), box.begin() + 1, box.end());
    Simulator simulator(tensors, boxes_.size());
    writer.launch(0, table, simulator);
    tally = simulator.tally;
    EXPECT_EQ(tally.stored_bytes, written) << "bytes written twice";
  }

  void launch_on_gpu() const {
    DeviceBackend& gpu = detail::cuda_backend();
    std::vector<detail::Handle> blocks;
    std::map<const std::byte*, std::byte*> places;
    const auto table = detail::make_cuda_box_table(0);
    table->add_batch(batch([&](const Storage& storage) {
      void* block = blocks.emplace_back(gpu.allocate(0, storage.nbytes() + cuda::kWordBytes)).get();
      std::byte* data = static_cast<std::byte*>(block) + cuda::misalignment(storage.data());
      gpu.copy_from_host(0, data, storage.data(), storage.nbytes());
      return places[storage.data()] = data;
    }));
    table->upload();
    table->launch(0);
    for (const Tensors& box : boxes_) {
      const Storage& target = box[0].storage();
      gpu.copy_to_host(0, target.data(), places.at(target.data()), target.nbytes());
    }
  }

  std::vector<Tensors> boxes_;
  std::vector<ReduceOp> ops_;
};

INSTANTIATE_TEST_SUITE_P(, CudaTables, testing::Bool(),
                         [](const auto& where) { return where.param ? "cuda" : "simulated"; });

TEST_P(CudaTables, CopyCastAndReduceAnyMixOfBoxesInOneLaunch) {
  constexpr std::array kFloats{DType::float32, DType::float16, DType::bfloat16};
  const auto dtype = [&] {
    return random.one_in(2) ? kFloats[random.between(0, 2)] : random.dtype();
  };
  for (int batch = 0; batch < 30; ++batch) {
    for (std::int64_t boxes = random.between(2, 30); boxes > 0; --boxes) {
      const Dims shape = random_shape(random, random.one_in(8) ? 6000 : 200);
      const DType from = dtype();
      const DType to = random.one_in(2) ? from : dtype();
      Tensors box{random.one_in(2) ? block(shape, to) : strided(shape, to, false)};
      for (std::int64_t k = random.one_in(2) ? 1 : random.between(2, 5); k > 0; --k) {
        box.push_back(random.one_in(2) ? block(shape, from) : strided(shape, from, true));
      }
      add(std::move(box), static_cast<ReduceOp>(random.between(0, is_complex(from) ? 1 : 3)));
    }
    ASSERT_NO_FATAL_FAILURE(check(batch % 3 == 0 ? 100 : cuda::TableWriter::kMostElements));
    EXPECT_EQ(tally.launches, on_gpu() ? 0 : 1);
  }
}

TEST_P(CudaTables, StoreAlignedRowsAWordAtATime) {
  const auto rows = [&](DType dtype) {
    return narrow(rehoused(random_bytes(random, {40, 512}, dtype)), 1, 64, 256);
  };
  add({rows(DType::uint8), rows(DType::uint8)});
  add({rows(DType::bfloat16), rows(DType::float32)});
  add({rows(DType::bfloat16), rows(DType::bfloat16), rows(DType::bfloat16), rows(DType::bfloat16)});
  check();
  // All that is narrower is from the table: a section for each thread, and a stride for each
  // operand.
  constexpr std::int64_t kRowThreads = 40 * 256 / 16 / 4;
  constexpr std::int64_t kFloatThreads = 40 * 256 / 8 / 4;
  const std::int64_t table_bytes = 8 * (kRowThreads * (1 + 2) + kFloatThreads * (2 + 2 * (2 + 4)));
  EXPECT_EQ(tally.bytes - tally.word_bytes, on_gpu() ? 0 : table_bytes);
}

TEST_P(CudaTables, CastToFloat8InPacksWithTheHostsBits) {
  for (const DType to : {DType::float8_e4m3fn, DType::float8_e5m2}) {
    for (const DenseTensor& in : inputs_for_float8()) {
      add({rehoused(random_bytes(random, in.shape(), to)), in});
    }
  }
  check(cuda::TableWriter::kMostElements, false);
  // All loads of elements take 16 bytes.
  EXPECT_GE(tally.word_bytes, on_gpu() ? 0 : 2 * (3 * 4 + 2 + 2) << 16);
}

TEST_P(CudaTables, LeaveALargeTransposeToTheTiledKernel) {
  add({block({256, 256}, DType::complex128), transpose(block({256, 256}, DType::complex128))});
  add({block({30, 20}, DType::float32), transpose(block({20, 30}, DType::float32))});
  add({block({7}, DType::uint8), block({7}, DType::uint8)});
  check();
  EXPECT_EQ(tally.launches, on_gpu() ? 0 : 2);
}

TEST_P(CudaKernels, CopyAnyLayout) {
  for (int i = 0; i < 1500; ++i) {
    const Dims shape = random_shape(random, 12000);
    const DType dtype = random.dtype();
    const DenseTensor out = random.one_in(2) ? block(shape, dtype) : strided(shape, dtype, false);
    ASSERT_TRUE(copies(out, strided(shape, dtype, true)));
  }
}

TEST_P(CudaKernels, CopyRowsFromAnyAddressEitherWay) {
  for (int i = 0; i < 1000; ++i) {
    const DType dtype = kOneOfEachSize[i % 5];
    const std::int64_t length = random.between(1, 100);
    const auto rows = [&] {
      return narrow(block({5, length + random.between(0, 9)}, dtype), 1, 0, length);
    };
    const DenseTensor out = rows();
    ASSERT_TRUE(copies(out, random.one_in(2) ? rows() : flip(rows(), {1})));
  }
}

TEST_P(CudaKernels, TransposeAcrossTilesAndMergedDims) {
  for (int i = 0; i < 300; ++i) {
    const DType dtype = kOneOfEachSize[i % 5];
    const std::int64_t grain = random.one_in(2) ? 16 : 1;
    Dims shape{random.between(1, 300 / grain) * grain, random.between(1, 200 / grain) * grain};
    if (random.one_in(2)) {
      shape = {random.between(2, 20), random.between(1, 9), random.between(1, 3),
               random.between(1, 9), random.between(2, 20)};
    }
    DenseTensor in = block(shape, dtype);
    if (random.one_in(2)) in = flip(in, {random.between(0, in.ndim() - 1)});
    in = random.one_in(2) ? transpose(in) : permute(in, random.permutation(in.ndim()));
    ASSERT_TRUE(copies(block(in.shape(), dtype), in));
  }
}

TEST_P(CudaKernels, SplitAndMergePlanes) {
  for (int i = 0; i < 400; ++i) {
    const DType dtype = kOneOfEachSize[i % 5];
    const std::int64_t pitch = random.between(2, random.one_in(2) ? 4 : 33);
    const std::int64_t planes = random.one_in(2) ? pitch : random.between(1, pitch);
    const std::int64_t pixels = random.between(1, 40000 / pitch / element_size(dtype));
    DenseTensor packed = narrow(block({2, pixels, pitch}, dtype), 2, 0, planes);
    if (random.one_in(2)) packed = flip(packed, {random.between(0, 2)});
    const DenseTensor planar =
        transpose(narrow(block({2, planes, pixels + 1}, dtype), 2, 1, pixels), 1, 2);
    ASSERT_TRUE(random.one_in(2) ? copies(planar, packed) : copies(packed, planar));
  }
}

// Speed cannot be measured in the simulator, but what it rests on can be counted.
TEST_P(CudaKernels, CommonCopiesMoveWordsAndAvoidBankConflicts) {
  split_launches = false;
  count_conflicts = true;
  const auto check = [&](const DenseTensor& viewed, double passes_allowed = 1) {
    SCOPED_TRACE(to_string(viewed));
    const DenseTensor dense = rehoused(random_bytes(random, viewed.shape(), viewed.dtype()));
    for (const bool into_view : {false, true}) {
      ASSERT_TRUE(into_view ? copies(viewed, dense) : copies(dense, viewed));
      EXPECT_GE(tally.word_bytes, 0.92 * tally.bytes);
      EXPECT_LE(tally.shared_passes, passes_allowed * tally.fewest_shared_passes);
    }
  };
  for (const DType dtype : kOneOfEachSize) {
    const auto base = [&](const Dims& shape) {
      return rehoused(random_bytes(random, shape, dtype));
    };
    check(transpose(base({256, 128})));
    check(transpose(base({255, 251})), 1.1);
    check(transpose(base({16, 12, 3, 12, 16})));
    // Only a warp that spans two planes conflicts.
    for (const int planes : {2, 3, 4, 6}) check(permute(base({2, 4096, planes}), {0, 2, 1}), 1.3);
    check(permute(base({4, 8, 128}), {1, 0, 2}));
    check(narrow(base({20, 1030}), 1, 3, 1024));
    check(flip(base({20, 1024}), {1}));
  }
}

TEST_P(CudaKernels, FillAnyLayout) {
  for (int i = 0; i < 500; ++i) {
    const DType dtype = random.dtype();
    const DenseTensor out = strided(random_shape(random, 5000), dtype, false);
    const Scalar value(dtype, random_bytes(random, {1}, dtype).raw_data());
    const DenseTensor expected = expected_from(out, [&](std::byte* element, std::size_t /*i*/) {
      std::memcpy(element, value.data(), element_size(dtype));
    });
    run("fill", {out}, {value}, [&](Simulator& launch) { cuda::launch_fill(out, value, launch); });
    ASSERT_TRUE(same_storage(out, expected)) << to_string(out);
  }
}

TEST_P(CudaKernels, CastEveryPairOfDTypes) {
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      if (to == from) continue;
      const Dims shape = random_shape(random, 1500);
      check_cast(strided(shape, to, false), strided(shape, from, true));
      check_cast(block({35, 40}, to), transpose(block({40, 35}, from)));
      check_cast(block({1100}, to), block({1100}, from));
    }
  }
}

TEST_P(CudaKernels, CastSixteenBitFloatsAtEveryTie) {
  // Every upper half of a float, with lower halves at and around the ties of both formats.
  const std::array<std::uint32_t, 7> lower{0, 0x0FFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001};
  const DenseTensor floats = rehoused(empty({std::int64_t{7} << 16}, DType::uint32));
  for (std::uint32_t i = 0; i < floats.numel(); ++i) {
    floats.data<std::uint32_t>()[i] = (i << 16) | lower[i >> 16];
  }
  const DenseTensor halves = slice(view(floats, DType::uint16), 0, Slice(1, 1 << 17, 2));
  for (const DType narrow_type : {DType::float16, DType::bfloat16}) {
    check_cast(block(floats.shape(), narrow_type), view(floats, DType::float32));
    check_cast(block(halves.shape(), DType::float32), view(halves, narrow_type));
  }
}

TEST_P(CudaKernels, CastToFloat8InPacksWithTheHostsBits) {
  split_launches = false;
  for (const DType to : {DType::float8_e4m3fn, DType::float8_e5m2}) {
    for (const DenseTensor& in : inputs_for_float8()) {
      const DenseTensor out = rehoused(random_bytes(random, in.shape(), to));
      check_cast(out, in, false);
      EXPECT_EQ(tally.word_bytes, on_gpu() ? 0 : in.nbytes());
      // Through tiles, an element at a time.
      check_cast(view(out, {256, -1}), transpose(view(in, {-1, 256})), false);
    }
  }
}

template <class T>
T combined(ReduceOp op, T a, T b) {
  if constexpr (!detail::kIsComplex<T>) {
    if (op == ReduceOp::max) return detail::combine<ReduceOp::max>(a, b);
    if (op == ReduceOp::min) return detail::combine<ReduceOp::min>(a, b);
  }
  return op == ReduceOp::sum ? detail::combine<ReduceOp::sum>(a, b)
                             : detail::combine<ReduceOp::prod>(a, b);
}

TEST_P(CudaKernels, CombineEveryDTypeAndOp) {
  for (int i = 0; i < 17 * 4 * 4; ++i) {
    const DType dtype = kAllDTypes[i % 17];
    const auto op = static_cast<ReduceOp>(i / 17 % (is_complex(dtype) ? 2 : 4));
    const Dims shape = random_shape(random, 5000);
    const bool dense = random.one_in(2);
    const auto operand = [&](bool is_input) {
      return dense ? block(shape, dtype) : strided(shape, dtype, is_input);
    };
    const DenseTensor out = operand(false);
    const Tensors tensors{out, random.one_in(2) ? out : operand(true), operand(true)};
    const DenseTensor expected = detail::visit_dtype(dtype, [&]<class T>(T /*tag*/) {
      const std::vector<T> a = elements_of<T>(tensors[1]);
      const std::vector<T> b = elements_of<T>(tensors[2]);
      return expected_from(out, [&](std::byte* element, std::size_t at) {
        const T result = combined(op, a[at], b[at]);
        std::memcpy(element, &result, sizeof(T));
      });
    });
    run("combine", tensors, {static_cast<int>(op)},
        [&](Simulator& launch) { cuda::launch_combine(tensors, op, launch); });
    ASSERT_TRUE(same_storage(out, expected, true)) << to_string(op) << " " << to_string(out);
  }
}

TEST_P(CudaKernels, ChecksumAddsEveryByteOnce) {
  for (const std::int64_t bytes : {0, 1, 15, 16, 17, 4095, 16384, 16385, 100001}) {
    const DenseTensor in = narrow(block({bytes + 1}, DType::uint8), 0, 1, bytes);
    const DenseTensor sum = block({}, DType::uint64);
    std::uint64_t expected = 0;
    for (std::int64_t i = 0; i < bytes; ++i) {
      expected += detail::checksum_term(i, in.data<std::uint8_t>()[i]);
    }
    const auto launch = [&](Simulator& simulator) { cuda::launch_checksum(in, sum, simulator); };
    run("checksum", {in, sum}, {}, launch, 1);
    EXPECT_EQ(*sum.data<std::uint64_t>(), expected) << bytes;
  }
}

}  // namespace
}  // namespace stridemesh::test
