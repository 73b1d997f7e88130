#include <algorithm>
#include <cstring>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/dense/reader.h>
#include <stridemesh/io/format/checksum.h>
#include <stridemesh/transform/blocks.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

/// It is summed and then copied, so it should stay in the first-level cache.
constexpr std::int64_t kSummedBytes = 4096;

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
void make_native(DType dtype, bool is_big_endian, std::span<std::byte> bytes) {
  if (dtype == DType::bool_) {
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(byte != std::byte{0});
  }
  if (!is_big_endian) return;
  const std::int64_t word = element_size(dtype) / (is_complex(dtype) ? 2 : 1);
  if (word == 2) swap_words<std::uint16_t>(bytes, [](auto w) { return __builtin_bswap16(w); });
  if (word == 4) swap_words<std::uint32_t>(bytes, [](auto w) { return __builtin_bswap32(w); });
  if (word == 8) swap_words<std::uint64_t>(bytes, [](auto w) { return __builtin_bswap64(w); });
}

/// Of a share of the rows, in the wider of the two dtypes.
bool have_equal_rows(const Checkpoint& checkpoint, std::size_t a, std::size_t b, WorkShare share) {
  const TensorInfo& first = checkpoint.info().tensors[a];
  const TensorInfo& second = checkpoint.info().tensors[b];
  if (first.nbytes() == 0) return true;
  if (first.checksum && second.checksum && first.dtype == second.dtype) {
    return first.checksum == second.checksum;
  }
  const DType dtype = first.nbytes() < second.nbytes() ? second.dtype : first.dtype;
  const std::int64_t rows = first.shape.empty() ? 1 : first.shape[0];
  const std::int64_t step = std::max<std::int64_t>(kLongRunBytes * 4 / (first.nbytes() / rows), 1);
  const std::int64_t end = rows * (share.turn + 1) / share.count;
  CheckpointReader reader(checkpoint, {}, {.verify = false}, {});
  TensorPart part = whole_of(first.shape);
  for (std::int64_t row = rows * share.turn / share.count; row < end; row += step) {
    if (!part.empty()) part[0] = IndexSet(Range{row, std::min(row + step, end)});
    const DenseTensor x = empty(shape_of(part), dtype);
    const DenseTensor y = empty(shape_of(part), dtype);
    reader.read(a, part, x);
    reader.read(b, part, y);
    if (std::memcmp(x.raw_data(), y.raw_data(), x.nbytes()) != 0) return false;
  }
  return true;
}

}  // namespace

CheckpointReader::CheckpointReader(const Checkpoint& checkpoint,
                                   std::span<const std::size_t> tensors,
                                   const ReaderOptions& options, ProgressMeter meter)
    : checkpoint_(checkpoint),
      tensors_(checkpoint.info().tensors),
      options_(options),
      meter_(std::move(meter)) {
  horizons_.reserve(tensors.size());
  std::int64_t horizon = 0;
  for (std::size_t k = tensors.size(); k > 1; --k) {
    const TensorInfo& own = tensors_[tensors[k - 2]];
    const TensorInfo& next = tensors_[tensors[k - 1]];
    const bool follows = checkpoint.is_plain(tensors[k - 2]) &&
                         checkpoint.is_plain(tensors[k - 1]) && next.file == own.file &&
                         next.nbytes() <= 2 * kLongRunBytes &&
                         next.offset - own.offset - own.nbytes() <= kLongRunBytes / 4;
    horizon = follows ? std::max(horizon, next.offset + next.nbytes()) : 0;
    if (follows) horizons_[tensors[k - 2]] = horizon;
  }
}

bool CheckpointReader::verifies(std::size_t tensor) const {
  return options_.verify && tensors_[tensor].checksum.has_value();
}

FileWindow& CheckpointReader::window_on(const std::shared_ptr<const File>& file) {
  if (file != file_) {
    close_window();
    file_ = file;
    window_.emplace(*file, options_.block_bytes, meter_.own_bytes() > kLargestBlockBytes);
  }
  return *window_;
}

void CheckpointReader::close_window() {
  if (!file_) return;
  window_->check();
  window_.reset();
  const std::shared_ptr<const File> file = std::exchange(file_, nullptr);
  file->check_unchanged(file->stamp());
}

void CheckpointReader::finish() {
  close_window();
  meter_.finish();
}

/// 0 where the window should show no more than each run, as most of what follows is not needed.
std::int64_t CheckpointReader::window_end(std::size_t tensor, const StoredBox& box,
                                          std::int64_t one_run) const {
  const std::int64_t bytes = box.shape.product() * element_size(tensors_[tensor].dtype);
  if (one_run >= kLongRunBytes || (one_run > 0 && bytes > std::max(8 * one_run, kLongRunBytes))) {
    return 0;
  }
  const auto horizon = horizons_.find(tensor);
  return horizon == horizons_.end() ? box.offset + bytes : horizon->second;
}

std::uint64_t CheckpointReader::read_box(std::size_t tensor, const StoredBox& box,
                                         const TensorPart& part, const DenseTensor& target,
                                         const Dequantizer* dequantizer) {
  const DType dtype = tensors_[tensor].dtype;
  const DType image_dtype = dequantizer != nullptr ? DType::float32 : dtype;
  const std::int64_t size = element_size(dtype);
  const bool sums = verifies(tensor);
  FileRuns runs(box, size, part);
  FileWindow& window = window_on(box.file);
  const std::int64_t end = window_end(tensor, box, runs.is_one_run() ? target.numel() * size : 0);
  std::uint64_t sum = 0;

  const auto read_block = [&](const DenseTensor& block) {
    const DenseTensor image = host_.image_of(block, image_dtype);
    std::byte* const out = image.raw_data();
    const bool is_final = out == block.raw_data();
    const bool may_stream = is_final && dtype != DType::bool_ && !box.big_endian;
    const std::int64_t bytes = block.numel() * size;
    std::int64_t at = 0;
    const auto read_run = [&](Run run) {
      const std::int64_t reach =
          run.length >= 2 * kLongRunBytes ? run.end() : std::max(end, run.end());
      while (run.length > 0) {
        const auto shown = window.show({run.begin, std::min(run.length, kSummedBytes)}, reach);
        if (sums) sum += checksum_of(run.begin - box.offset, shown);
        if (dequantizer != nullptr) {
          dequantizer->apply(box, run.begin - box.offset, shown,
                             reinterpret_cast<float*>(out) + at);
        } else {
          window.copy(shown, out + at, may_stream);
        }
        at += std::ssize(shown);
        run = {run.begin + std::ssize(shown), run.length - std::ssize(shown)};
      }
    };
    while (at < bytes) {
      const FileRuns::Rows rows = runs.take_rows(bytes - at);
      for (std::int64_t row = 0; row < rows.count; ++row) {
        read_run({rows.first.begin + row * rows.stride, rows.first.length});
      }
    }
    window.check();
    make_native(image_dtype, box.big_endian, {out, static_cast<std::size_t>(image.nbytes())});
    if (!is_final) copy_disjoint(block, image);
    meter_.advance(bytes);
  };
  const std::int64_t elements = options_.block_bytes / element_size(image_dtype);
  for_each_block(std::ranges::is_sorted(box.order) ? target : permute(target, box.order),
                 std::max<std::int64_t>(elements, 1), 1, read_block);
  return sum;
}

std::uint64_t CheckpointReader::read(std::size_t tensor, const TensorPart& part,
                                     const DenseTensor& target,
                                     const std::optional<StoredScale>& scale) {
  if (target.numel() == 0) return 0;
  if (scale && (!dequantizer_ || dequantized_ != tensor)) {
    dequantizer_.reset();
    const DenseTensor scales = empty(tensors_[scale->tensor].shape, tensors_[scale->tensor].dtype);
    read_whole(scale->tensor, scales);
    dequantizer_.emplace(tensors_[tensor], scales, scale->block);
    dequantized_ = tensor;
  }
  std::uint64_t sum = 0;
  checkpoint_.for_each_box(tensor, bounds_of(part), [&](const StoredBox& box) {
    TensorPart inside = part;
    DenseTensor piece = target;
    for (int d = 0; d < box.shape.ndim(); ++d) {
      if (box.shape[d] == tensors_[tensor].shape[d]) continue;
      inside[d].intersect(Range{box.origin[d], box.origin[d] + box.shape[d]});
      piece = narrow(piece, d, part[d].count_below(box.origin[d]), inside[d].size());
    }
    if (piece.numel() == 0) return;
    sum += read_box(tensor, box, inside, piece, scale ? &*dequantizer_ : nullptr);
  });
  return sum;
}

void CheckpointReader::read_whole(std::size_t tensor, const DenseTensor& target,
                                  const std::optional<StoredScale>& scale) {
  check(tensor, read(tensor, whole_of(target.shape()), target, scale));
}

std::uint64_t CheckpointReader::sum(std::size_t tensor, WorkShare share) {
  const TensorInfo& stored = tensors_[tensor];
  FileWindow& window = window_on(checkpoint_.open(stored.file));
  const std::int64_t step = stored.nbytes() / share.count;
  const std::int64_t end =
      share.turn + 1 == share.count ? stored.nbytes() : step * (share.turn + 1);
  std::uint64_t sum = 0;
  for (std::int64_t at = step * share.turn; at < end;) {
    const auto shown = window.show({stored.offset + at, end - at}, stored.offset + end);
    sum += checksum_of(at, shown);
    at += std::ssize(shown);
  }
  return sum;
}

void CheckpointReader::check(std::size_t tensor, std::uint64_t checksum) const {
  if (!verifies(tensor) || checksum == tensors_[tensor].checksum) return;
  if (file_) file_->check_unchanged(file_->stamp());
  refuse_corrupt(checkpoint_, tensor);
}

void check_rivals(const Checkpoint& checkpoint, const Match& match, WorkShare share) {
  for (const auto& [a, b] : match.rivals) {
    if (have_equal_rows(checkpoint, a, b, share)) continue;
    fail<ValueError>(checkpoint.op(), printable(checkpoint.path().native()),
                     " has different values for ", in_quotes(checkpoint.info().tensors[a].name),
                     " and ", in_quotes(checkpoint.info().tensors[b].name),
                     ", but their targets are one tensor; untie them, or load only one");
  }
}

void refuse_corrupt(const Checkpoint& checkpoint, std::size_t tensor) {
  const TensorInfo& stored = checkpoint.info().tensors[tensor];
  fail_file(checkpoint.op(), checkpoint.info().files[stored.file],
            concat("the file is corrupt: ", describe(stored), " does not match its checksum"));
}

}  // namespace stridemesh::detail
