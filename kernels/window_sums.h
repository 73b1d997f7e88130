#pragma once

// The gradient of unfold: each element is the sum of the windows that cover it, and is written
// once. Only the CPU and CUDA have this kernel; transform/accumulate.h serves every device.

#include <array>
#include <cstdint>
#include <utility>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail {

/// Where an output lies under the windows along `dim`. Window w starts at position w * step.
struct WindowPlace {
  int dim = 0;
  std::int64_t step = 1;
  std::int64_t first = 0;  ///< The position of the output's index 0. It may be negative.
  bool adds = false;       ///< Whether the sums start from the output's values, and not from 0.
};

/// Terms are added in the order of their windows, in accumulator_of(dtype), and rounded once.
struct WindowSums : WindowPlace {
  /// `windows` is shaped as a result of unfold. The two have one dtype, and neither is empty.
  WindowSums(const DenseTensor& out, const DenseTensor& windows, const WindowPlace& place)
      : WindowPlace(place),
        dtype(out.dtype()),
        others(plan_loops(
            std::array{narrow(out, dim, 0, 1), narrow(select(windows, -1, 0), dim, 0, 1)})),
        length(out.shape()[dim]),
        count(windows.shape()[dim]),
        size(windows.shape().back()),
        out_stride(out.strides()[dim] * element_size(dtype)),
        window_stride(windows.strides()[dim] * element_size(dtype)),
        term_stride(windows.strides().back() * element_size(dtype)) {
    // Windows that continue each other on both sides are one long window.
    if (step == size && window_stride == size * term_stride) step = size *= std::exchange(count, 1);
  }

  DType dtype;
  LoopPlan others;      ///< The output's other dims, over the output and the windows.
  std::int64_t length;  ///< Of the output along `dim`.
  std::int64_t count;
  std::int64_t size;
  // In bytes.
  std::int64_t out_stride;
  std::int64_t window_stride;
  std::int64_t term_stride;  ///< Within a window.
};

void sum_windows_on_cpu(const DenseTensor& out, const DenseTensor& windows,
                        const WindowPlace& place);
void sum_windows_on_gpu(const DenseTensor& out, const DenseTensor& windows,
                        const WindowPlace& place);

}  // namespace stridemesh::detail
