#pragma once

// matmul for integers, which cuBLAS lacks. It is plain: a thread takes one element of the output.

#include <span>

#include <stridemesh/kernels/cuda/compute/numbers.h>

namespace stridemesh::detail::cuda {

/// T is unsigned: products that wrap have the same bits for either sign.
template <class T>
struct IntegerMatmulKernel {
  static constexpr int kSharedBytes = 0;

  /// `tensors` are the output, a and b.
  explicit IntegerMatmulKernel(std::span<const DenseTensor> tensors)
      : out(tensors[0].raw_data()), a(tensors[1].raw_data()), b(tensors[2].raw_data()) {
    const int columns = tensors[0].ndim() - 1;
    const int rows = columns - 1;
    const auto bytes = [&](int operand, int dim) {
      return tensors[operand].strides()[dim] * std::int64_t{sizeof(T)};
    };
    for (int d = columns; d >= 0; --d) {
      elements.add(
          {tensors[0].shape()[d], {d == columns ? 0 : bytes(1, d), d == rows ? 0 : bytes(2, d)}});
    }
    depth = tensors[1].shape()[columns];
    a_step = bytes(1, columns);
    b_step = bytes(2, rows);
    blocks = ceil_div(elements.count(), kThreads);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::int64_t index = std::int64_t{thread.block} * kThreads + thread.index;
    if (index >= elements.count()) return;
    const auto at = elements.at(index);
    T total = 0;
    for (std::int64_t k = 0; k < depth; ++k) {
      const T product = combine<ReduceOp::prod>(load<T>(a + at.of[0] + k * a_step),
                                                load<T>(b + at.of[1] + k * b_step));
      total = combine<ReduceOp::sum>(total, product);
    }
    store(out + index * sizeof(T), total);
  }

  std::byte* out;
  const std::byte* a;
  const std::byte* b;
  WideNest<2> elements;
  std::int64_t depth = 0;
  std::int64_t a_step = 0;
  std::int64_t b_step = 0;
  std::int64_t blocks = 0;
};

template <class Launcher>
void launch_integer_matmul(std::span<const DenseTensor> tensors, Launcher& launch) {
  visit_kinds<kIntegers>(tensors[0].dtype(), [&]<class T>(T /*tag*/) {
    launch(IntegerMatmulKernel<std::make_unsigned_t<T>>(tensors));
  });
}

}  // namespace stridemesh::detail::cuda
