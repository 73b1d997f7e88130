#include <stridemesh/dense/views.h>
#include <stridemesh/transform/call_kernel.h>
#include <stridemesh/transform/creation.h>

#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using Int32s = std::vector<int>;

const ArgNeeds kBlock{.contiguous = true};

class PrepareDense : public OnEachDevice {
 protected:
  static DenseTensor counting(const Dims& shape) {
    return view(arange(shape.product(), DType::int32, device()), shape);
  }

  /// Registers a kernel for int32 on this device, under a name of its own.
  static std::string define(const std::vector<ArgNeeds>& needs, KernelFunction function) {
    static int count = 0;
    std::string op = "prepare_test_" + std::to_string(count++);
    register_kernel({op, device().type, {DType::int32}, needs, std::move(function)});
    return op;
  }
};
STRIDEMESH_ON_EACH_DEVICE(PrepareDense);

DenseTensor memory_of(const DenseTensor& x) { return as_strided(x, {x.numel()}, {1}); }

TEST_P(PrepareDense, DoesNotCopyWhatFits) {
  const DenseTensor x = counting({3, 2, 2})[Slice(1, {})];
  const ArgNeeds all{Access::in, true, DType::int32, device(), MemoryLayout::nchw};
  EXPECT_EQ(prepare_data(x, all).raw_data(), x.raw_data());
  EXPECT_EQ(prepare_data(transpose(x), {}).strides(), transpose(x).strides());

  const DenseTensor one_channel = counting({2, 1, 3});
  const DenseTensor tagged = prepare_data(one_channel, {.layout = MemoryLayout::nhwc});
  EXPECT_EQ(tagged.raw_data(), one_channel.raw_data());
  EXPECT_EQ(tagged.memory_layout(), MemoryLayout::nhwc);
}

TEST_P(PrepareDense, EachSwitchControlsOnlyItsOwnTransform) {
  const DenseTensor x = flip(counting({2, 3, 4, 2}), {2});
  const Device other = test_device(1);
  const ArgNeeds needs{Access::in, true, DType::float64, other, MemoryLayout::nhwc};
  for (int bits = 0; bits < 16; ++bits) {
    SCOPED_TRACE(bits);
    const TransformFlag flag{(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0};
    const DenseTensor y = prepare_data(x, needs, flag);
    EXPECT_EQ(to_vector<int>(y), to_vector<int>(x));
    EXPECT_EQ(y.dtype(), flag.dtype ? DType::float64 : DType::int32);
    EXPECT_EQ(y.device(), flag.device ? other : device());
    EXPECT_EQ(y.memory_layout(), flag.layout ? MemoryLayout::nhwc : MemoryLayout::nchw);
    EXPECT_EQ(y.is_contiguous(y.memory_layout()), bits != 0);
    EXPECT_EQ(y.raw_data() == x.raw_data(), bits == 0);
  }
}

TEST_P(PrepareDense, ContiguizesWithTheOtherTransformsOff) {
  const ArgNeeds needs{.contiguous = true, .dtype = DType::float32};
  const DenseTensor y =
      prepare_data(transpose(counting({2, 3})), needs, TransformFlag::contiguous_only());
  EXPECT_EQ(y.dtype(), DType::int32);
  EXPECT_EQ(to_vector<int>(memory_of(y)), (Int32s{0, 3, 1, 4, 2, 5}));
}

TEST_P(PrepareDense, ConvertsBetweenNchwAndNhwc) {
  const DenseTensor last = prepare_data(counting({1, 2, 1, 3}), {.layout = MemoryLayout::nhwc});
  EXPECT_EQ(last.shape(), (Dims{1, 2, 1, 3}));
  EXPECT_EQ(to_vector<int>(memory_of(last)), (Int32s{0, 3, 1, 4, 2, 5}));
  for (const ArgNeeds& needs : {kBlock, ArgNeeds{.layout = MemoryLayout::nchw}}) {
    EXPECT_EQ(to_vector<int>(memory_of(prepare_data(last, needs))), (Int32s{0, 1, 2, 3, 4, 5}));
  }
}

TEST_P(PrepareDense, TakesOptionalsAndListsAndPassesWhatHasNoStorage) {
  const DenseTensor fits = counting({2, 2});
  const DenseTensor meta(Storage(), DType::int8, {2, 2}, {1, 2});
  EXPECT_FALSE(prepare_data(std::optional<DenseTensor>(), kBlock).has_value());
  EXPECT_TRUE(prepare_data(std::optional(transpose(fits)), kBlock)->is_contiguous());
  EXPECT_TRUE(prepare_data(std::vector<DenseTensor>(), kBlock).empty());

  const ArgNeeds needs{.contiguous = true, .dtype = DType::int32, .device = device()};
  const std::vector<DenseTensor> list =
      prepare_data(std::vector{meta, transpose(fits), fits}, needs);
  ASSERT_EQ(list.size(), 3);
  EXPECT_EQ(to_string(list[0]), to_string(meta));
  EXPECT_EQ(to_string(prepare_data(meta, needs)), to_string(meta));
  EXPECT_EQ(to_vector<int>(memory_of(list[1])), (Int32s{0, 2, 1, 3}));
  EXPECT_EQ(list[2].raw_data(), fits.raw_data());
}

TEST_P(PrepareDense, WriteBackReachesOnlyTheView) {
  const DenseTensor x = counting({6});
  const DenseTensor odd = x[Slice({}, {}, -2)];
  const DenseTensor prepared =
      prepare_data(odd, {Access::in_out, true, DType::float64, Device::cpu()});
  for (int i = 0; i < 3; ++i) prepared.data<double>()[i] *= 10;
  write_back(odd, prepared);
  EXPECT_EQ(to_vector<int>(x), (Int32s{0, 10, 2, 30, 4, 50}));
  EXPECT_REFUSED(ValueError, "write_back", write_back(x, prepared));
}

TEST_P(PrepareDense, OptionalsListsAndSelectedRowsNestAndAreWrittenBack) {
  const DenseTensor x = counting({2, 2});
  const ArgNeeds needs{.access = Access::in_out, .contiguous = true};
  const std::optional sparse = SelectedRows(counting({2}), transpose(x), 5);
  const std::optional<SelectedRows> rows = prepare_data(sparse, needs);
  EXPECT_EQ(to_vector<int>(memory_of(rows->values())), (Int32s{0, 2, 1, 3}));
  fill_(rows->values()[0], 9);
  write_back(sparse, rows);
  EXPECT_EQ(to_vector<int>(x), (Int32s{9, 1, 9, 3}));

  const std::optional columns = unbind(x, 1);
  const auto list = prepare_data(columns, needs);
  fill_(list->back(), 7);
  EXPECT_EQ(to_vector<int>(x), (Int32s{9, 1, 9, 3}));
  write_back(columns, list);
  EXPECT_EQ(to_vector<int>(x), (Int32s{9, 7, 9, 7}));
  EXPECT_TRUE(prepare_data({x, transpose(x)}, kBlock).back().is_contiguous());

  const std::optional<SelectedRows> none;
  write_back(none, prepare_data(none, needs));
  EXPECT_REFUSED(ValueError, "1 tensors but 0 prepared", write_back(sparse, none));
  EXPECT_REFUSED(ValueError, "2 tensors but 1 prepared", write_back(*columns, {x}));
}

TEST_P(PrepareDense, CallKernelFitsEachArgumentAndWritesOutputsBack) {
  const ArgNeeds total{.access = Access::in_out, .contiguous = true};
  const ArgNeeds term{.contiguous = true, .dtype = DType::int32};
  const ArgNeeds mark{.access = Access::out, .contiguous = true};
  const std::string op = define({total, term, mark}, [](auto args, auto attributes) {
    for (const DenseTensor& x : args) EXPECT_TRUE(x.is_contiguous() && x.device() == device());
    detail::combine_into(args[0], args[0], args[1], ReduceOp::sum);
    fill_(args[2], attributes[0]);
  });
  const DenseTensor x = counting({3, 3});
  const DenseTensor host = zeros({4});
  call_kernel(op, {diagonal(x), from_vector<double>({10, 20, 30}), host[Slice(1, {}, 2)]}, {7});
  EXPECT_EQ(to_vector<int>(x), (Int32s{10, 1, 2, 3, 24, 5, 6, 7, 38}));
  EXPECT_EQ(to_vector<int>(host), (Int32s{0, 7, 0, 7}));
}

TEST_P(PrepareDense, AKernelReadsItsInputsAsTheyWereBeforeItWrote) {
  const std::string op =
      define({{.access = Access::in_out}, {}}, [](auto args, auto /*attributes*/) {
        for (int i = 0; i < args[0].size(0); ++i) {
          detail::combine_into(args[0][i], args[0][i], args[1][i], ReduceOp::sum);
        }
      });
  const DenseTensor x = to(from_vector<int>({1, 2, 4, 8, 16, 32, 64}), device());
  call_kernel(op, {x[Slice(1, {})], x[Slice({}, -1)]});
  EXPECT_EQ(to_vector<int>(x), (Int32s{1, 3, 6, 12, 24, 48, 96}));
}

TEST_P(PrepareDense, CallKernelRefusesBeforeItRuns) {
  const std::string op =
      define({{.access = Access::out}, {}},
             [](auto /*args*/, auto /*attributes*/) { ADD_FAILURE() << "the kernel ran"; });
  const DenseTensor x = counting({2});
  EXPECT_REFUSED(ValueError, "at least one", call_kernel(op, {}));
  EXPECT_REFUSED(ValueError, "takes 2 tensors, not 1", call_kernel(op, {x}));
  EXPECT_REFUSED(TypeError, "int8", call_kernel(op, {to(x, DType::int8), x}));
  EXPECT_REFUSED(ValueError, "read-only", call_kernel(op, {x.as_read_only(), x}));
  EXPECT_REFUSED(ValueError, "overlaps itself", call_kernel(op, {expand(x, {2, 2}), x}));
  EXPECT_REFUSED(ValueError, "switched off",
                 call_kernel(op, {x, to(x, test_device(1))}, {}, TransformFlag::contiguous_only()));
}

}  // namespace
}  // namespace stridemesh::test
