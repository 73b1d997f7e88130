#include <cstring>

#include <boost/container_hash/hash.hpp>
#include <fcntl.h>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/dense/file_window.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

/// Host memory for blocks that a file cannot reach directly. It is allocated at first use.
class HostBlock {
 public:
  HostBlock(const DenseTensor& x, DType dtype, std::int64_t elements)
      : device_(x.device()),
        dtype_(dtype),
        bytes_(pooled_size(std::min(elements, x.numel()) * element_size(dtype))) {}

  /// `block` itself if it is row-major host memory of the file's dtype, else a stand-in that is.
  DenseTensor image_of(const DenseTensor& block) {
    if (device_.is_cpu() && block.dtype() == dtype_ && block.is_contiguous()) return block;
    if (!memory_) memory_ = backend_of("copy_", device_).allocate_pinned(bytes_);
    return from_blob(memory_.get(), dtype_, block.shape());
  }

 private:
  Device device_;
  DType dtype_;
  std::int64_t bytes_;
  Handle memory_;
};

template <class Word, class Swap>
void swap_words(std::span<std::byte> bytes, Swap swap) {
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, &bytes[at], sizeof(Word));
    word = swap(word);
    std::memcpy(&bytes[at], &word, sizeof(Word));
  }
}

/// Turns stored elements into ones that kernels can take.
void make_native(const TensorInfo& tensor, std::span<std::byte> bytes) {
  if (tensor.dtype == DType::bool_) {
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(byte != std::byte{0});
  }
  if (!tensor.big_endian) return;
  const std::int64_t word = element_size(tensor.dtype) / (is_complex(tensor.dtype) ? 2 : 1);
  if (word == 2) swap_words<std::uint16_t>(bytes, [](auto w) { return __builtin_bswap16(w); });
  if (word == 4) swap_words<std::uint32_t>(bytes, [](auto w) { return __builtin_bswap32(w); });
  if (word == 8) swap_words<std::uint64_t>(bytes, [](auto w) { return __builtin_bswap64(w); });
}

DenseTensor in_file_order(const TensorInfo& tensor, const DenseTensor& x) {
  if (!tensor.fortran_order) return x;
  Dims reversed;
  for (int d = x.ndim() - 1; d >= 0; --d) reversed.push_back(d);
  return permute(x, reversed);
}

std::int64_t elements_per_block(const BlockOptions& options, std::int64_t element_bytes) {
  return std::max<std::int64_t>(options.block_bytes / element_bytes, 1);
}

void report(const BlockOptions& options, std::int64_t done, std::int64_t total) {
  if (options.on_block) options.on_block(static_cast<double>(done) / static_cast<double>(total));
}

}  // namespace

void read_part(const File& file, const TensorInfo& tensor, const PartRuns& part,
               const DenseTensor& target, const BlockOptions& options) {
  if (target.numel() == 0) return;
  const std::int64_t elements = elements_per_block(options, element_size(tensor.dtype));
  FileRuns runs(tensor, target.shape(), part);
  FileWindow window(file, options.block_bytes, tensor.offset + tensor.nbytes());
  HostBlock host(target, tensor.dtype, elements);
  const bool is_large = target.nbytes() > options.block_bytes;
  std::int64_t done = 0;

  for_each_block(in_file_order(tensor, target), elements, 1, [&](const DenseTensor& block) {
    const DenseTensor image = host.image_of(block);
    const bool is_direct = image.raw_data() == block.raw_data();
    const std::span<std::byte> bytes(image.raw_data(), image.nbytes());
    for (std::span<std::byte> rest = bytes; !rest.empty();) {
      const Run run = runs.take(std::ssize(rest));
      if (runs.is_one_run() || run.length >= kLongRunBytes) {
        file.read(run.begin, rest.first(run.length));
      } else {
        window.read(run, rest.data(), is_direct && is_large);
      }
      rest = rest.subspan(run.length);
    }
    window.check();
    make_native(tensor, bytes);
    if (!is_direct) copy_disjoint(block, image);
    report(options, done += block.numel(), target.numel());
  });
  file.check_unchanged(file.stamp());
}

void write_part(const File& file, const TensorInfo& tensor, const PartRuns& part,
                const DenseTensor& source, const BlockOptions& options, WorkShare share) {
  if (source.numel() == 0) return;
  const std::int64_t size = element_size(tensor.dtype);
  const std::int64_t fair = std::max(ceil_div(source.numel(), share.count), kLongRunBytes / size);
  const std::int64_t elements = std::min(elements_per_block(options, size), fair);
  FileRuns runs(tensor, source.shape(), part);
  HostBlock host(source, tensor.dtype, elements);
  std::int64_t done = 0;
  std::int64_t number = 0;

  for_each_block(source, elements, 1, [&](const DenseTensor& block) {
    const bool is_mine = number++ % share.count == share.turn;
    const DenseTensor image = is_mine ? host.image_of(block) : block;
    if (image.raw_data() != block.raw_data()) copy_disjoint(image, block);
    for (std::int64_t at = 0; at < block.nbytes();) {
      const Run run = runs.take(block.nbytes() - at);
      if (is_mine) file.write(run.begin, std::span(image.raw_data() + at, run.length));
      // The disk starts now, which shortens the last sync and keeps progress honest.
      if (is_mine && run.length >= kLongRunBytes) {
        ::sync_file_range(file.descriptor(), run.begin, run.length, SYNC_FILE_RANGE_WRITE);
      }
      at += run.length;
    }
    report(options, done += block.numel(), source.numel());
  });
}

std::size_t digest_of(const DenseTensor& x, std::int64_t block_bytes) {
  std::size_t digest = 0;
  if (x.numel() == 0) return digest;
  const std::int64_t elements = elements_per_block({block_bytes}, element_size(x.dtype()));
  HostBlock host(x, x.dtype(), elements);
  for_each_block(x, elements, 1, [&](const DenseTensor& block) {
    const DenseTensor image = host.image_of(block);
    if (image.raw_data() != block.raw_data()) copy_disjoint(image, block);
    const std::string_view bytes(reinterpret_cast<const char*>(image.raw_data()), image.nbytes());
    boost::hash_combine(digest, std::hash<std::string_view>()(bytes));
  });
  return digest;
}

ProgressMeter::ProgressMeter(const Progress& progress, std::span<const TensorInfo> tensors)
    : progress_(progress) {
  for (const TensorInfo& tensor : tensors) total_ += tensor.nbytes();
}

void ProgressMeter::within(const TensorInfo& tensor, double fraction) const {
  if (!progress_ || fraction >= 1) return;
  progress_(done_ + static_cast<std::int64_t>(fraction * static_cast<double>(tensor.nbytes())),
            total_);
}

void ProgressMeter::finish(const TensorInfo& tensor) {
  done_ += tensor.nbytes();
  if (progress_) progress_(done_, total_);
}

}  // namespace stridemesh::detail
