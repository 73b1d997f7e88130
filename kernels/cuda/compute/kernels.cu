// Runs reductions, matmul and creation on the GPU.

#include <stridemesh/kernels/cuda/compute/creation.h>
#include <stridemesh/kernels/cuda/compute/cublas.h>
#include <stridemesh/kernels/cuda/compute/integer_matmul.h>
#include <stridemesh/kernels/cuda/compute/kernels.h>
#include <stridemesh/kernels/cuda/compute/reduce.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail::cuda {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

void reduce_on_gpu(ReduceOp op, Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("reduce", tensors);
  launch_reduce(op, tensors, launcher);
}

void arg_reduce_on_gpu(ReduceOp op, Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher(op == ReduceOp::max ? "argmax" : "argmin", tensors);
  launch_arg_reduce(op, tensors, launcher);
}

void matmul_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  if (!is_integer(tensors[0].dtype())) return cublas_matmul(tensors);
  const GpuLauncher launcher("matmul", tensors);
  launch_integer_matmul(tensors, launcher);
}

template <RandomLaw kLaw>
void random_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher(kLaw == RandomLaw::uniform ? "rand" : "randn", tensors);
  launch_random<kLaw>(tensors[0], attributes, launcher);
}

void arange_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("arange", tensors);
  launch_arange(tensors[0], attributes, launcher);
}

}  // namespace

ComputeFunctions compute_functions() {
  return {elementwise_on_gpu,
          reduce_on_gpu,
          arg_reduce_on_gpu,
          matmul_on_gpu,
          random_on_gpu<RandomLaw::uniform>,
          random_on_gpu<RandomLaw::normal>,
          arange_on_gpu,
          matmul_on_gpu};
}

}  // namespace stridemesh::detail::cuda
