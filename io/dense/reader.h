#pragma once

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/dense/dequantizer.h>
#include <stridemesh/io/dense/file_window.h>
#include <stridemesh/io/format/match.h>

namespace stridemesh::detail {

/// Lets `count` readers of the same bytes share the work on them. This one is number `turn`.
struct WorkShare {
  std::int64_t turn = 0;
  std::int64_t count = 1;
};

struct ReaderOptions {
  bool verify = true;
  /// It holds at most three blocks: one on the host, one on the device, and a file window.
  std::int64_t block_bytes = kLargestBlockBytes;
};

/// Reads one process's share of a load. Every load, of every format and layout, comes down to it.
class CheckpointReader {
 public:
  /// `tensors` are those that will be read, in stored order. Small ones then share a window.
  CheckpointReader(const Checkpoint& checkpoint, std::span<const std::size_t> tensors,
                   const ReaderOptions& options, ProgressMeter meter);

  /// Whether read() sums the bytes of this tensor.
  bool verifies(std::size_t tensor) const;

  /// Fills `target`, which is that part of the tensor, with a cast to its dtype. Returns what the
  /// part adds to the tensor's checksum.
  std::uint64_t read(std::size_t tensor, const TensorPart& part, const DenseTensor& target,
                     const std::optional<StoredScale>& scale = std::nullopt);
  /// read() and check() of all of it.
  void read_whole(std::size_t tensor, const DenseTensor& target,
                  const std::optional<StoredScale>& scale = std::nullopt);
  /// What a share of the tensor's bytes adds to its checksum.
  std::uint64_t sum(std::size_t tensor, WorkShare share);
  /// Refuses a tensor that it verifies, and whose parts add up to another `checksum`.
  void check(std::size_t tensor, std::uint64_t checksum) const;

  /// Refuses a file that has been written to since it was opened.
  void finish();

 private:
  FileWindow& window_on(const std::shared_ptr<const File>& file);
  void close_window();
  std::int64_t window_end(std::size_t tensor, const StoredBox& box, std::int64_t one_run) const;
  std::uint64_t read_box(std::size_t tensor, const StoredBox& box, const TensorPart& part,
                         const DenseTensor& target, const Dequantizer* dequantizer);

  const Checkpoint& checkpoint_;
  const std::vector<TensorInfo>& tensors_;
  ReaderOptions options_;
  ProgressMeter meter_;
  /// For a tensor, where the small ones end that follow it and will be read.
  std::unordered_map<std::size_t, std::int64_t> horizons_;
  HostBlock host_;
  std::shared_ptr<const File> file_;
  std::optional<FileWindow> window_;
  /// The scales of the last tensor that had some, as it may be read in many parts.
  std::optional<Dequantizer> dequantizer_;
  std::size_t dequantized_ = 0;
};

/// Refuses stored tensors that differ although their targets are tied.
void check_rivals(const Checkpoint& checkpoint, const Match& match, WorkShare share);

[[noreturn]] void refuse_corrupt(const Checkpoint& checkpoint, std::size_t tensor);

}  // namespace stridemesh::detail
