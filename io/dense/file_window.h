#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <stridemesh/io/dense/file_mapping.h>
#include <stridemesh/io/dense/file_runs.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/kernels/cpu/simd.h>

namespace stridemesh::detail {

/// Picks runs out of a file, through a window that slides along it. The window is mapped, so the
/// bytes between the runs are never copied; where that cannot be done, it is read.
class FileWindow {
 public:
  /// The window has at most about `bytes`. If it `streams`, the targets are large and not needed
  /// soon, so they are written past the cache.
  FileWindow(const File& file, std::int64_t bytes, bool streams)
      : file_(file), capacity_(bytes), streams_(streams) {}
  FileWindow(const FileWindow&) = delete;
  FileWindow& operator=(const FileWindow&) = delete;
  ~FileWindow();

  /// The first bytes of `run`. If the window must move for them, it does not reach past `end`.
  std::span<const std::byte> show(Run run, std::int64_t end) {
    if (run.begin < shown_.begin || run.begin >= shown_.end()) move_to(run.begin, end);
    return {data_ + (run.begin - shown_.begin),
            static_cast<std::size_t>(std::min(run.end(), shown_.end()) - run.begin)};
  }
  /// Copies bytes that show() has just given.
  void copy(std::span<const std::byte> bytes, std::byte* target, bool may_stream);

  /// Throws if the file has lost bytes under the window, so that it showed zeros for them.
  void check() const;

 private:
  void move_to(std::int64_t offset, std::int64_t end);
  bool try_map(std::int64_t offset);

  const File& file_;
  std::int64_t capacity_;
  bool streams_;
  Run shown_;
  std::byte* data_ = nullptr;
  std::optional<FileMapping> mapping_;
  std::vector<std::byte> buffer_;
  decltype(cpu::SimdRoutines::stream) stream_ = cpu::simd().stream;
  std::int64_t last_streamed_ = 0;
  cpu::LineList lines_;
};

}  // namespace stridemesh::detail
