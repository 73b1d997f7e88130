#pragma once

// Tensors of any strides and on any device pass to and from files a block at a time.

#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/io/dense/file_runs.h>

namespace stridemesh::detail {

inline constexpr std::int64_t kLargestBlockBytes = 8 << 20;

/// Host memory for blocks that a file cannot reach directly. It grows as they need.
class HostBlock {
 public:
  /// `block` itself if it is row-major host memory of that dtype, else a stand-in that is.
  DenseTensor image_of(const DenseTensor& block, DType dtype);

 private:
  Handle memory_;
  std::int64_t bytes_ = 0;
};

/// Calls `visit(offset, bytes)` for each run that `values`, which are `part` of `tensor`, have in
/// the file. Returns what they add to the tensor's checksum.
using RunVisitor = std::function<void(std::int64_t, std::span<const std::byte>)>;
std::uint64_t for_each_run(const TensorInfo& tensor, const TensorPart& part,
                           const DenseTensor& values, std::int64_t block_bytes, HostBlock& host,
                           const RunVisitor& visit);

/// Runs `allocate`. If memory runs out, the error names the op, `what` it was for and the size.
template <class Allocate>
auto allocating(std::string_view op, std::string_view what, std::int64_t bytes,
                const Allocate& allocate) try {
  return allocate();
} catch (const DeviceError& error) {
  fail<DeviceError>(op, "cannot allocate ", what, ", which has ", bytes, " bytes: ", error.what());
}

/// Turns this rank's bytes into calls of a user's Progress, which counts those of all ranks.
class ProgressMeter {
 public:
  ProgressMeter() = default;
  ProgressMeter(stridemesh::Progress progress, std::int64_t own_bytes, std::int64_t all_bytes)
      : progress_(std::move(progress)), own_bytes_(own_bytes), all_bytes_(all_bytes) {}

  std::int64_t own_bytes() const { return own_bytes_; }
  void advance(std::int64_t bytes);
  void finish() const;

 private:
  stridemesh::Progress progress_;
  std::int64_t own_bytes_ = 0;
  std::int64_t all_bytes_ = 0;
  std::int64_t done_ = 0;
};

}  // namespace stridemesh::detail
