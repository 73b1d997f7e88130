#pragma once

// Moves a strided tensor on any device to and from its place in a file, a block at a time. Every
// load and save, of every format and layout, comes down to these two functions.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <span>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/io/dense/file_runs.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/transform/blocks.h>

namespace stridemesh::detail {

inline constexpr std::int64_t kLargestBlockBytes = 8 << 20;

/// What to allocate for a block. The pool keeps a block of each size, so there must be few sizes.
constexpr std::int64_t pooled_size(std::int64_t bytes) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(bytes)));
}

struct BlockOptions {
  /// A call holds at most three blocks: one on the host, one on the device, and a file window.
  std::int64_t block_bytes = kLargestBlockBytes;
  /// Hears after each block which fraction of the call is done.
  std::function<void(double)> on_block = nullptr;
};

/// Lets `count` holders of the same values share the work on them. This one is number `turn`.
struct WorkShare {
  std::int64_t turn = 0;
  std::int64_t count = 1;
};

/// Fills `target` with the part of `tensor` that it stands for, cast to its dtype. Throws if the
/// file has been written to since it was opened.
void read_part(const File& file, const TensorInfo& tensor, const PartRuns& part,
               const DenseTensor& target, const BlockOptions& options);

/// Writes `source` as that part of `tensor`, with one system call or more for each run.
void write_part(const File& file, const TensorInfo& tensor, const PartRuns& part,
                const DenseTensor& source, const BlockOptions& options, WorkShare share = {});

/// A hash of the values of `x`. It depends on `block_bytes`, but not on strides or the device.
std::size_t digest_of(const DenseTensor& x, std::int64_t block_bytes);

/// Turns the steps through a list of tensors into calls of a user's Progress.
class ProgressMeter {
 public:
  ProgressMeter(const Progress& progress, std::span<const TensorInfo> tensors);

  /// `fraction` of `tensor` is done.
  void within(const TensorInfo& tensor, double fraction) const;
  void finish(const TensorInfo& tensor);

 private:
  const Progress& progress_;
  std::int64_t done_ = 0;
  std::int64_t total_ = 0;
};

}  // namespace stridemesh::detail
