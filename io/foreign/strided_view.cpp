#include <algorithm>
#include <cstring>

#include <stridemesh/io/foreign/strided_view.h>

namespace stridemesh::detail {
namespace {

bool is_packed_in(const Dims& order, const Dims& shape, const Dims& strides) {
  std::int64_t expected = 1;
  for (int k = order.ndim() - 1; k >= 0; --k) {
    if (shape[order[k]] > 1 && strides[order[k]] != expected) return false;
    expected *= shape[order[k]];
  }
  return true;
}

/// A File::Decoder that shows the elements of a view as if they were packed in the box's order.
class Gatherer {
 public:
  Gatherer(const StoredBox& box, const Dims& strides, std::int64_t element_bytes)
      : begin_(box.offset), end_(box.offset + element_bytes), run_bytes_(element_bytes) {
    for (int k = box.order.ndim() - 1; k >= 0; --k) {
      const std::int64_t size = box.shape[box.order[k]];
      if (size == 1) continue;
      const std::int64_t stride = strides[box.order[k]] * element_bytes;
      end_ += (size - 1) * stride;
      if (sizes_.empty() && stride == run_bytes_) {
        run_bytes_ *= size;
      } else {
        sizes_.push_back(size);
        strides_.push_back(stride);
      }
    }
  }

  void operator()(const File& file, std::int64_t offset, std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      const std::int64_t count = std::min(run_bytes_ - offset % run_bytes_, std::ssize(bytes));
      std::int64_t source = begin_ + offset % run_bytes_;
      std::int64_t run = offset / run_bytes_;
      for (int k = 0; k < sizes_.ndim(); run /= sizes_[k++])
        source += run % sizes_[k] * strides_[k];
      copy(file, source, bytes.first(count));
      bytes = bytes.subspan(count);
      offset += count;
    }
  }

 private:
  void copy(const File& file, std::int64_t source, std::span<std::byte> bytes) {
    constexpr std::int64_t kPageBytes = 4096;
    if (std::ssize(bytes) >= kPageBytes) return file.read_stored(source, bytes);
    if (source < page_begin_ || source + std::ssize(bytes) > page_begin_ + std::ssize(page_)) {
      page_begin_ = source;
      page_.resize(std::min(kPageBytes, end_ - source));
      file.read_stored(source, page_);
    }
    std::memcpy(bytes.data(), &page_[source - page_begin_], bytes.size());
  }

  std::int64_t begin_;
  std::int64_t end_;
  std::int64_t run_bytes_;
  Dims sizes_;    // Of the dims that step from run to run, from the innermost.
  Dims strides_;  // In bytes.
  std::int64_t page_begin_ = 0;
  std::vector<std::byte> page_;
};

}  // namespace

StoredBox strided_box(const TensorInfo& tensor, const Dims& strides,
                      const std::shared_ptr<const File>& file) {
  StoredBox box = stored_box(tensor, file);
  if (is_packed_in(box.order, box.shape, strides)) return box;
  std::stable_sort(box.order.begin(), box.order.end(),
                   [&](std::int64_t a, std::int64_t b) { return strides[a] > strides[b]; });
  if (is_packed_in(box.order, box.shape, strides)) return box;
  box.file = std::make_shared<const File>(
      file->decoded(tensor.nbytes(), Gatherer(box, strides, element_size(tensor.dtype))));
  box.offset = 0;
  return box;
}

}  // namespace stridemesh::detail
