#include <algorithm>

#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/format/checksum.h>
#include <stridemesh/transform/blocks.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {

DenseTensor HostBlock::image_of(const DenseTensor& block, DType dtype) {
  if (block.device().is_cpu() && block.dtype() == dtype && block.is_contiguous()) return block;
  const std::int64_t bytes = block.numel() * element_size(dtype);
  if (bytes > bytes_) {
    memory_.reset();
    // The pool keeps a block of each size, so there must be few sizes.
    const std::uint64_t size = std::bit_ceil(static_cast<std::uint64_t>(bytes));
    memory_ = backend_of("copy_", block.device()).allocate_pinned(size);
    bytes_ = static_cast<std::int64_t>(size);
  }
  return from_blob(memory_.get(), dtype, block.shape());
}

std::uint64_t for_each_run(const TensorInfo& tensor, const TensorPart& part,
                           const DenseTensor& values, std::int64_t block_bytes, HostBlock& host,
                           const RunVisitor& visit) {
  if (values.numel() == 0) return 0;
  const std::int64_t size = element_size(tensor.dtype);
  FileRuns runs(stored_box(tensor), size, part);
  std::uint64_t sum = 0;
  for_each_block(values, std::max<std::int64_t>(block_bytes / size, 1), 1, [&](const auto& block) {
    const DenseTensor image = host.image_of(block, tensor.dtype);
    if (image.raw_data() != block.raw_data()) copy_disjoint(image, block);
    for (std::span<const std::byte> rest(image.raw_data(), image.nbytes()); !rest.empty();) {
      const Run run = runs.take(std::ssize(rest));
      sum += checksum_of(run.begin - tensor.offset, rest.first(run.length));
      if (visit) visit(run.begin, rest.first(run.length));
      rest = rest.subspan(run.length);
    }
  });
  return sum;
}

void ProgressMeter::advance(std::int64_t bytes) {
  done_ += bytes;
  if (!progress_ || done_ >= own_bytes_) return;
  const long double fraction = static_cast<long double>(done_) / own_bytes_;
  progress_(own_bytes_ == all_bytes_ ? done_ : static_cast<std::int64_t>(fraction * all_bytes_),
            all_bytes_);
}

void ProgressMeter::finish() const {
  if (progress_) progress_(all_bytes_, all_bytes_);
}

}  // namespace stridemesh::detail
