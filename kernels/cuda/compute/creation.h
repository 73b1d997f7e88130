#pragma once

// rand, randn and arange.

#include <span>

#include <stridemesh/kernels/cuda/compute/numbers.h>
#include <stridemesh/kernels/cuda/index_keys.h>
#include <stridemesh/kernels/random_stream.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

template <RandomLaw kLaw, class T>
struct RandomKernel {
  static constexpr int kSharedBytes = 0;
  /// As many as one block of the random stream gives.
  static constexpr int kLanes = sizeof(T) == 8 ? 2 : 4;
  enum : std::uint8_t { kElement, kNumber, kFirstLane };

  RandomKernel(const DenseTensor& out, std::span<const Scalar> attributes)
      : data(out.raw_data()),
        seed(attributes[0].to<std::uint64_t>()),
        first(attributes[1].to<std::uint64_t>()) {
    LoopPlan plan;
    std::int64_t stride = 1;
    for (int d = out.ndim() - 1; d >= 0; stride *= out.shape()[d--]) {
      plan.loops.push_back({out.shape()[d], {stride, attributes[2 + d].to<std::int64_t>()}});
    }
    merge_loops(plan);
    row_size = plan.loops[0].size;
    step = plan.loops[0].strides[kNumber];
    plan.loops[0] = {ceil_div(row_size, kLanes), {kLanes, step * kLanes, kLanes}};
    for (const Loop& loop : plan.loops) packs.add(loop);
    blocks = ceil_div(packs.count(), kThreads);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::int64_t index = std::int64_t{thread.block} * kThreads + thread.index;
    if (index >= packs.count()) return;
    const auto at = packs.at(index);
    std::byte* target = data + at.of[kElement] * sizeof(T);
    const std::uint64_t number = first + at.of[kNumber];
    const auto lanes = static_cast<int>(lesser<std::int64_t>(row_size - at.of[kFirstLane], kLanes));
    if (step == 1 && number % kLanes == 0) {
      // Spelled so that the compiler sees that the lanes share their block.
      Pack<T, kLanes> pack;
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kLanes; ++i) pack.lane[i] = value_of(number / kLanes * kLanes | i);
      return store_lanes(target, sizeof(T), lanes, pack);
    }
    STRIDEMESH_ROLLED
    for (int i = 0; i < lanes; ++i) store(target + i * sizeof(T), value_of(number + i * step));
  }

  STRIDEMESH_THREAD_CODE T value_of(std::uint64_t number) const {
    auto value = random_value<kLaw, ComputeType<T>>(seed, number);
    // As random_value() narrows, but by the GPU's instruction.
    if constexpr (kIsSmallFloat<T> && kLaw == RandomLaw::uniform) {
      value = same_bits<float>(same_bits<std::uint32_t>(value) & kUniformMask<T>);
    }
    return rounded<T>(value);
  }

  std::byte* data;
  std::uint64_t seed;
  std::uint64_t first;
  std::int64_t row_size = 0;
  std::int64_t step = 0;
  WideNest<3> packs;
  std::int64_t blocks = 0;
};

template <RandomLaw kLaw, class Launcher>
void launch_random(const DenseTensor& out, std::span<const Scalar> attributes, Launcher& launch) {
  visit_kinds<kFloats>(out.dtype(),
                       [&]<class T>(T /*tag*/) { launch(RandomKernel<kLaw, T>(out, attributes)); });
}

/// One element of arange, worked out in Wide.
template <class Wide>
struct RangeStep {
  STRIDEMESH_THREAD_CODE void operator()(std::int64_t i) const {
    on_element_type(dtype, [&](auto tag) {
      using T = decltype(tag);
      if constexpr (kIsOfKinds<T, kReals>) {
        store(out + i * sizeof(T), convert<T>(arange_value(start, step, first + i)));
      }
    });
  }

  std::byte* out;
  DType dtype;
  Wide start;
  Wide step;
  std::int64_t first;
};

template <class Wide, class Launcher>
void launch_range_in(const DenseTensor& out, std::span<const Scalar> attributes, Launcher& launch) {
  const RangeStep<Wide> step{out.raw_data(), out.dtype(), attributes[0].to<Wide>(),
                             attributes[1].to<Wide>(), attributes[2].to<std::int64_t>()};
  launch_for_each(out.numel(), step, launch);
}

template <class Launcher>
void launch_arange(const DenseTensor& out, std::span<const Scalar> attributes, Launcher& launch) {
  if (is_floating_point(attributes[0].dtype()) || is_floating_point(attributes[1].dtype())) {
    return launch_range_in<double>(out, attributes, launch);
  }
  launch_range_in<std::int64_t>(out, attributes, launch);
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
