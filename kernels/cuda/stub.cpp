// Stands in for the CUDA kernels in a build without CUDA, where no tensor can be on a GPU.

#include <stridemesh/kernels/attention.h>
#include <stridemesh/kernels/box_table.h>
#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/layers.h>
#include <stridemesh/kernels/math_op.h>
#include <stridemesh/kernels/window_sums.h>

namespace stridemesh::detail {

std::vector<Kernel> cuda_kernels() { return {}; }
std::unique_ptr<BoxTable> make_cuda_box_table(int /*index*/) { return nullptr; }
void layers::run_on_gpu(std::string_view op, const Job& /*job*/,
                        std::span<const DenseTensor> /*tensors*/) {
  fail<DeviceError>(op, "this build has no CUDA");
}
void math_on_gpu(MathOp /*op*/, std::span<const DenseTensor> /*tensors*/,
                 std::span<const Scalar> /*numbers*/) {}
void sum_windows_on_gpu(const DenseTensor& /*out*/, const DenseTensor& /*windows*/,
                        const WindowPlace& /*place*/) {}

void cuda::attention_weights(const AttentionBlock& /*block*/, const DenseTensor& /*products*/,
                             const DenseTensor& /*weights*/, const DenseTensor& /*factor*/) {}
void cuda::attention_score_gradients(const AttentionBlock& /*block*/,
                                     const DenseTensor& /*products*/,
                                     const DenseTensor& /*dweights*/,
                                     const DenseTensor& /*weights*/,
                                     const DenseTensor& /*dscores*/) {}

}  // namespace stridemesh::detail
