#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/checksum.h>
#include <stridemesh/kernels/compute_kernels.h>
#include <stridemesh/kernels/cpu/arithmetic.h>
#include <stridemesh/kernels/cpu/compute/kernels.h>
#include <stridemesh/kernels/cpu/copy.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

void copy_kernel(Tensors tensors, Attributes /*attributes*/) { cpu::copy(plan_loops(tensors)); }

void cast_kernel(Tensors tensors, Attributes /*attributes*/) {
  cpu::map_rows(plan_loops(tensors), cpu::cast_rows(tensors[0].dtype(), tensors[1].dtype()));
}

/// A copy from an input whose strides are all 0.
void fill_kernel(Tensors tensors, Attributes attributes) {
  LoopPlan plan = plan_loops(tensors);
  plan.operands = 2;
  plan.data[1] = const_cast<std::byte*>(attributes[0].data());
  plan.element_bytes[1] = plan.element_bytes[0];
  cpu::copy(plan);
}

void combine_kernel(Tensors tensors, Attributes attributes) {
  const auto op = static_cast<ReduceOp>(attributes[0].to<int>());
  check_reducible("combine", op, tensors[0].dtype());
  cpu::map_rows(plan_loops(tensors), cpu::combine_rows(tensors[0].dtype(), op));
}

void checksum_kernel(Tensors tensors, Attributes /*attributes*/) {
  const std::byte* bytes = tensors[0].raw_data();
  const std::int64_t count = tensors[0].nbytes();
  std::uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum) num_threads(cpu::threads_for(count))
  for (std::int64_t i = 0; i < count; ++i) {
    sum += checksum_term(i, static_cast<std::uint8_t>(bytes[i]));
  }
  cpu::store(tensors[1].raw_data(), sum);
}

}  // namespace

std::vector<Kernel> cpu_kernels() {
  std::vector<Kernel> kernels = builtin_kernels(
      DeviceType::cpu, {copy_kernel, cast_kernel, fill_kernel, combine_kernel, checksum_kernel});
  kernels = with_index_kernels(std::move(kernels), DeviceType::cpu, cpu_index_functions());
  return with_compute_kernels(
      std::move(kernels), DeviceType::cpu,
      {cpu::elementwise_kernel, cpu::reduce_kernel, cpu::arg_reduce_kernel, cpu::matmul_kernel,
       cpu::rand_kernel, cpu::randn_kernel, cpu::arange_kernel});
}

}  // namespace stridemesh::detail
