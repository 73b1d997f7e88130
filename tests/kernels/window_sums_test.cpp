// The gradient of unfold, against a loop that scatters each window's terms.

#include <stridemesh/kernels/cuda/window_sums.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/view_grads.h>

#include "emulator/simulator.h"
#include "kernels/strided.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

/// With a complex number's parts side by side.
std::vector<double> parts_of(const DenseTensor& x) {
  const DenseTensor host = to(x, Device::cpu());
  return to_vector<double>(is_complex(x.dtype()) ? as_real(host) : host);
}

/// x, once its whole storage holds numbers from 0 to 3, which every dtype has.
DenseTensor with_small_numbers(Random& random, const DenseTensor& x) {
  const DenseTensor all(x.storage(), x.dtype(), {x.storage().nbytes() / element_size(x.dtype())},
                        {1});
  const DenseTensor parts = is_complex(x.dtype()) ? as_real(all) : all;
  std::vector<std::uint8_t> numbers(parts.numel());
  for (std::uint8_t& number : numbers) number = random.bits() % 4;
  copy_(parts, from_vector(numbers, parts.shape()));
  return x;
}

/// The exact sums of dout over `windows`, a view of the dense x, rounded once to x's dtype.
std::vector<double> scattered_sums(const DenseTensor& x, const DenseTensor& windows,
                                   const DenseTensor& dout) {
  const int parts = is_complex(x.dtype()) ? 2 : 1;
  const std::vector<double> terms = parts_of(dout);
  std::vector<double> sums(x.numel() * parts);
  std::size_t next = 0;
  for (const std::int64_t position : positions_of(windows)) {
    for (int part = 0; part < parts; ++part) sums[position * parts + part] += terms[next++];
  }
  return parts == 2 ? sums : parts_of(to(from_vector(sums), x.dtype()));
}

/// Windows that overlap, touch or leave gaps, along any dim.
struct RandomUnfold {
  RandomUnfold(Random& random, DType dtype) {
    const std::int64_t grain = random.one_in(3) ? 8 : 1;
    const std::int64_t length = random.between(1, random.one_in(3) ? 200 : 24);
    size = random.between(0, std::min<std::int64_t>(length, random.one_in(2) ? 4 : 40)) * grain;
    step = random.between(1, random.one_in(2) ? 3 : 12) * grain;
    if (size > 0 && random.one_in(8)) step = size;
    Dims shape;
    for (std::int64_t d = random.between(1, 3); d > 0; --d) shape.push_back(random.between(1, 3));
    if (length * grain < 25) shape[random.between(0, shape.ndim() - 1)] = random.between(8, 40);
    dim = static_cast<int>(random.between(0, shape.ndim() - 1));
    shape[dim] = length * grain + random.between(0, 2);
    x = empty(shape, dtype);
    const Dims unfolded = windows().shape();
    dout =
        with_small_numbers(random, random.one_in(2) ? empty(unfolded, dtype)
                                                    : random_tensor(random, unfolded, dtype, true));
  }

  DenseTensor windows() const { return unfold(x, dim, size, step); }
  std::vector<double> expected() const { return scattered_sums(x, windows(), dout); }
  std::string text() const {
    return detail::concat(x.shape(), ".unfold(", dim, ", ", size, ", ", step, ") from ",
                          dout.dtype(), " with strides ", dout.strides());
  }

  DenseTensor x;
  DenseTensor dout;
  int dim;
  std::int64_t size;
  std::int64_t step;
};

class UnfoldGradient : public OnEachDevice {
 protected:
  static DenseTensor there(const DenseTensor& x) { return with_storage_on(x, device()); }

  Random random{1};
};
STRIDEMESH_ON_EACH_DEVICE(UnfoldGradient);

TEST_P(UnfoldGradient, SumsAnyWindowsOfAnyDType) {
  for (std::size_t i = 0; i < 20 * kAllDTypes.size(); ++i) {
    const RandomUnfold c(random, kAllDTypes[i % kAllDTypes.size()]);
    ASSERT_EQ(parts_of(unfold_grad(c.x, there(c.dout), c.dim, c.size, c.step)), c.expected())
        << c.text();
  }
}

TEST_P(UnfoldGradient, CrossesTilesInEveryDirection) {
  // The shape, and then dim, size and step.
  const std::vector<std::pair<Dims, Dims>> cases{{{2, 4200}, {1, 48, 16}}, {{4300}, {0, 3, 1}},
                                                 {{150, 40}, {0, 24, 8}},  {{9, 1100}, {0, 3, 2}},
                                                 {{700, 7}, {1, 3, 2}},    {{9000}, {0, 5, 4500}}};
  for (const auto& [shape, args] : cases) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      const DenseTensor x = empty(shape, dtype);
      const DenseTensor windows = unfold(x, args[0], args[1], args[2]);
      const DenseTensor dout = with_small_numbers(random, empty(windows.shape(), dtype));
      EXPECT_EQ(parts_of(unfold_grad(x, there(dout), args[0], args[1], args[2])),
                scattered_sums(x, windows, dout))
          << to_string(windows);
    }
  }
}

TEST_P(UnfoldGradient, AddsInTheOrderOfTheWindowsWhateverTheStrides) {
  if (GetParam() == DeviceType::custom) GTEST_SKIP() << "its passes have an order of their own";
  const DenseTensor x = empty({60, 20});
  const DenseTensor windows = unfold(x, 0, 24, 2);
  std::vector<float> terms(windows.numel());
  for (float& term : terms) term = static_cast<float>(random.between(-999, 999)) / 7;
  std::vector<float> expected(x.numel());
  std::size_t next = 0;
  for (const std::int64_t position : positions_of(windows)) expected[position] += terms[next++];
  const DenseTensor dout = there(from_vector(terms, windows.shape()));
  for (const int densest : {0, 1, 2}) {
    const DenseTensor laid = transpose(contiguous(transpose(dout, densest, 2)), densest, 2);
    EXPECT_EQ(to_vector<float>(unfold_grad(x, laid, 0, 24, 2)), expected) << densest;
  }
}

TEST_P(UnfoldGradient, RoundsAWiderGradientOnce) {
  // Element 1 is 257 + 1. In bfloat16, 257 and 256 + 1 are both 256.
  const DenseTensor dout = there(from_vector<float>({0, 257, 1, 0}, {2, 2}));
  const DenseTensor grad = unfold_grad(empty({3}, DType::bfloat16), dout, 0, 2, 1);
  EXPECT_EQ(grad.dtype(), DType::bfloat16);
  EXPECT_EQ(parts_of(grad), (std::vector<double>{0, 258, 0}));
  EXPECT_EQ(parts_of(unfold_grad(empty({3}), narrow(dout, 0, 0, 1), 0, 2, INT64_MAX)),
            (std::vector<double>{0, 257, 0}));
}

TEST_P(UnfoldGradient, IsWhatBackwardGivesThroughAnyChainOfViews) {
  using View = DenseTensor (*)(const DenseTensor&);
  const std::vector<std::pair<DType, View>> cases{
      // 200 terms, which bfloat16 could not add up.
      {DType::bfloat16, [](const DenseTensor& t) { return unfold(t, 1, 200, 1); }},
      {DType::bfloat16, [](const DenseTensor& t) { return unfold(select(t, 0, 2), 0, 200, 1); }},
      {DType::float32, [](const DenseTensor& t) { return unfold(t, 0, 2, 3); }},
      {DType::float32, [](const DenseTensor& t) { return transpose(unfold(t, 1, 5, 2)); }},
      {DType::float32, [](const DenseTensor& t) { return unfold(flip(t, {1}), 1, 5, 2); }},
      {DType::float32, [](const DenseTensor& t) { return flip(unfold(t, 1, 5, 2), {2}); }},
      {DType::float32, [](const DenseTensor& t) { return unfold(unfold(t, 0, 3, 1), 1, 3, 2); }}};
  for (const auto& [dtype, view_of] : cases) {
    const DenseTensor x = empty({5, 400}, dtype);
    const DenseTensor dout = with_small_numbers(random, empty(view_of(x).shape(), dtype));
    DenseTensor leaf = zeros(x.shape(), dtype, device());
    leaf.requires_grad_();
    backward(view_of(leaf), there(dout));
    EXPECT_EQ(parts_of(leaf.grad()), scattered_sums(x, view_of(x), dout)) << to_string(view_of(x));
  }
}

Simulator::Tally simulate_window_sums(const DenseTensor& x, const DenseTensor& dout,
                                      const detail::WindowPlace& place) {
  Simulator simulator(std::array{x, dout});
  detail::cuda::launch_window_sums(detail::WindowSums(x, dout, place), simulator);
  return simulator.tally;
}

TEST(SimulatedUnfoldGradient, ReadsEachTermAndWritesEachElementOnce) {
  Random random(2);
  for (std::size_t i = 0; i < 10 * kAllDTypes.size(); ++i) {
    const RandomUnfold c(random, kAllDTypes[i % kAllDTypes.size()]);
    if (c.size == 0) continue;
    // In two parts, as around a shard boundary.
    const std::int64_t length = c.x.shape()[c.dim];
    const std::int64_t head = random.one_in(2) ? 0 : random.between(0, length - 1);
    std::int64_t bytes = 0;
    for (const auto& [first, count] : {std::pair{0L, head}, std::pair{head, length - head}}) {
      if (count == 0) continue;
      const DenseTensor part = narrow(c.x, c.dim, first, count);
      bytes += simulate_window_sums(part, c.dout, {c.dim, c.step, first}).bytes;
    }
    ASSERT_EQ(parts_of(c.x), c.expected()) << c.text();
    EXPECT_EQ(bytes, c.x.nbytes() + c.dout.nbytes()) << c.text();
  }
}

TEST(SimulatedUnfoldGradient, MovesWordsWhereTheWindowsAreAligned) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const Simulator::Tally tally =
        simulate_window_sums(empty({3, 256}, dtype), zeros({3, 13, 64}, dtype), {1, 16});
    EXPECT_EQ(tally.word_bytes, tally.bytes);
  }
}

}  // namespace
}  // namespace stridemesh::test
