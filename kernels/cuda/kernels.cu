// Runs the kernels of this folder on the GPU.

#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/checksum.h>
#include <stridemesh/kernels/cuda/compute/kernels.h>
#include <stridemesh/kernels/cuda/copy.h>
#include <stridemesh/kernels/cuda/launcher.cuh>
#include <stridemesh/kernels/cuda/table_writer.h>
#include <stridemesh/kernels/cuda/window_sums.h>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail {
namespace cuda {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

void copy_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("copy", tensors);
  launch_copy(tensors[0], tensors[1], launcher);
}

void cast_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("cast", tensors);
  launch_cast(tensors[0], tensors[1], launcher);
}

void fill_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("fill", tensors);
  launch_fill(tensors[0], attributes[0], launcher);
}

void combine_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("combine", tensors);
  launch_combine(tensors, static_cast<ReduceOp>(attributes[0].to<int>()), launcher);
}

void checksum_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("checksum", tensors);
  launch_checksum(tensors[0], tensors[1], launcher);
}

class GpuBoxTable final : public BoxTable {
 public:
  explicit GpuBoxTable(int index) : index_(index) {}

  void add_batch(std::span<const BoxOp> ops) override { writer_.add_batch(ops); }

  void upload() override {
    const std::vector<Word> words = writer_.take_table();
    if (words.empty()) return;
    table_ = Storage::allocate(std::ssize(words) * kWordBytes, Device::cuda(index_));
    queue_upload(index_, table_.data(), words.data(), table_.nbytes());
  }

  void launch(std::size_t batch) const override {
    const GpuLauncher launcher("copy", index_);
    if (table_) note_use(index_, table_.data());
    writer_.launch(batch, table_.data(), launcher);
  }

 private:
  int index_;
  TableWriter writer_;
  Storage table_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<BoxTable> make_cuda_box_table(int index) {
  return std::make_unique<cuda::GpuBoxTable>(index);
}

void sum_windows_on_gpu(const DenseTensor& out, const DenseTensor& windows,
                        const WindowPlace& place) {
  const cuda::GpuLauncher launcher("unfold_grad", std::array{out, windows});
  cuda::launch_window_sums(WindowSums(out, windows, place), launcher);
}

std::vector<Kernel> cuda_kernels() {
  std::vector<Kernel> kernels = with_index_kernels(
      builtin_kernels(DeviceType::cuda, {cuda::copy_on_gpu, cuda::cast_on_gpu, cuda::fill_on_gpu,
                                         cuda::combine_on_gpu, cuda::checksum_on_gpu}),
      DeviceType::cuda, cuda_index_functions());
  return with_compute_kernels(std::move(kernels), DeviceType::cuda, cuda::compute_functions());
}

}  // namespace stridemesh::detail
