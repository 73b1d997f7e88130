#pragma once

// The kernel of math_op.h. The op is an argument, so the GPU holds each function once for float32
// and once for float64.

#include <span>

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/cuda/compute/numbers.h>
#include <stridemesh/kernels/math_op.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

template <class Number>
STRIDEMESH_CALLED_CODE Number apply_math(MathOp op, Number a, Number b) {
  return math_value(op, a, b);
}

template <class T>
struct MathKernel {
  static constexpr int kSharedBytes = 0;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    ComputeType<T> inputs[kItemsPerThread][2] = {};
    std::byte* targets[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (thread.item(k) >= elements.count()) continue;
      const auto at = elements.at(thread.item(k));
      targets[k] = data[0] + at.of[0];
      STRIDEMESH_UNROLLED
      for (int i = 0; i < 2; ++i) {
        inputs[k][i] = is_stored[i] ? widened(load<T>(data[i + 1] + at.of[i + 1])) : numbers[i];
      }
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (targets[k] == nullptr) continue;
      store(targets[k], rounded<T>(apply_math(op, inputs[k][0], inputs[k][1])));
    }
  }

  MathOp op = MathOp::sin;
  bool is_stored[2] = {};
  ComputeType<T> numbers[2] = {};
  std::byte* data[3] = {};
  LoopNest<3> elements{};
  std::int64_t blocks = 0;
};

template <class Launcher>
void launch_math(MathOp op, std::span<const DenseTensor> tensors, std::span<const Scalar> numbers,
                 Launcher& launch) {
  // The output stands in for numbers, since it keeps no loops from merging.
  boost::container::static_vector<DenseTensor, kMaxOperands> walked;
  for (const DenseTensor& x : tensors) walked.push_back(x.has_storage() ? x : tensors[0]);
  const LoopPlan all = plan_loops({walked.data(), walked.size()});
  visit_kinds<kFloats>(tensors[0].dtype(), [&]<class T>(T /*tag*/) {
    MathKernel<T> kernel{op};
    auto number = numbers.begin();
    for (std::size_t i = 0; i + 1 < tensors.size(); ++i) {
      kernel.is_stored[i] = tensors[i + 1].has_storage();
      if (!kernel.is_stored[i]) kernel.numbers[i] = element_from<ComputeType<T>>(*number++);
    }
    for_each_piece(all, launch.max_elements, [&](const LoopPlan& plan) {
      std::copy_n(plan.data.begin(), 3, kernel.data);
      kernel.elements = LoopNest<3>(plan, 0);
      kernel.blocks = ceil_div(plan.count(), kItemsPerBlock);
      launch(kernel);
    });
  });
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
