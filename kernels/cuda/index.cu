// Runs the indexing kernels on the GPU. CUB sorts the keys.

#include <cub/device/device_radix_sort.cuh>

#include <stridemesh/kernels/cuda/index_rows.h>
#include <stridemesh/kernels/cuda/launcher.cuh>

namespace stridemesh::detail {
namespace cuda {
namespace {

using Tensors = std::span<const DenseTensor>;
using Attributes = std::span<const Scalar>;

class IndexLauncher : public GpuLauncher {
 public:
  IndexLauncher(std::string_view op, Tensors tensors)
      : GpuLauncher(op, tensors), op_(op), device_(tensors[0].device()) {}

  SortedKeys sort(const DenseTensor& keys, const DenseTensor& positions, int bits) const {
    SortedKeys sorted{empty({keys.numel()}, DType::int64, device_),
                      empty({keys.numel()}, DType::int64, device_)};
    const auto words = [](const DenseTensor& x) {
      return reinterpret_cast<std::uint64_t*>(x.raw_data());
    };
    std::size_t bytes = 0;
    const auto run = [&](void* workspace) {
      check(op_,
            cub::DeviceRadixSort::SortPairs(workspace, bytes, words(keys), words(sorted.keys),
                                            words(positions), words(sorted.positions), keys.numel(),
                                            0, bits, current_stream(device_.index)));
    };
    run(nullptr);  // Only finds the size of the workspace.
    run(scratch(std::max<std::size_t>(bytes, 1)).data());
    return sorted;
  }

 private:
  std::string_view op_;
  Device device_;
};

void get_on_gpu(Tensors tensors, Attributes attributes) {
  const IndexLauncher launcher("index_get", tensors);
  launch_move_rows(Written::rows, tensors, attributes, launcher);
}

void put_on_gpu(Tensors tensors, Attributes attributes) {
  const IndexLauncher launcher("index_put", tensors);
  launch_move_rows(Written::table, tensors, attributes, launcher);
}

void add_on_gpu(Tensors tensors, Attributes attributes) {
  const IndexLauncher launcher("index_add", tensors);
  launch_add_rows(tensors, attributes, launcher);
}

void keys_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("index_keys", tensors);
  launch_on_lists<ExtendKey>(tensors, attributes, launcher);
}

void digits_on_gpu(Tensors tensors, Attributes attributes) {
  const GpuLauncher launcher("index_digits", tensors);
  launch_on_lists<TakeDigit>(tensors, attributes, launcher);
}

void mask_on_gpu(Tensors tensors, Attributes /*attributes*/) {
  const GpuLauncher launcher("nonzero", tensors);
  launch_mask(tensors, launcher);
}

}  // namespace
}  // namespace cuda

IndexFunctions cuda_index_functions() {
  return {cuda::get_on_gpu,    cuda::put_on_gpu,  cuda::add_on_gpu, cuda::keys_on_gpu,
          cuda::digits_on_gpu, cuda::mask_on_gpu, cuda::mask_on_gpu};
}

}  // namespace stridemesh::detail
