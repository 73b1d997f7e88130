#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <stridemesh/io/dense/file_mapping.h>
#include <stridemesh/io/dense/file_runs.h>
#include <stridemesh/io/format/file.h>
#include <stridemesh/kernels/cpu/lookahead.h>

namespace stridemesh::detail {

/// Picks short runs out of a file, through a window that slides forward. The window is mapped, so
/// the bytes between the runs are never copied; where that cannot be done, it is read.
class FileWindow {
 public:
  /// The window has about `bytes`, and never reaches past `end`.
  FileWindow(const File& file, std::int64_t bytes, std::int64_t end)
      : file_(file), capacity_(bytes), end_(end) {}
  FileWindow(const FileWindow&) = delete;
  FileWindow& operator=(const FileWindow&) = delete;
  ~FileWindow();

  /// A `streamed` target is large and not needed soon, so it is written past the cache.
  void read(Run run, std::byte* target, bool streamed);
  /// Throws if the file has lost bytes under the window, so that read() gave zeros for them.
  void check() const;

 private:
  void stream(Run run, std::byte* target);
  void move_to(std::int64_t offset);
  bool try_map(std::int64_t offset);

  const File& file_;
  std::int64_t capacity_;
  std::int64_t end_;
  Run shown_;
  std::byte* data_ = nullptr;
  std::optional<FileMapping> mapping_;
  std::vector<std::byte> buffer_;
  std::int64_t last_streamed_ = 0;
  cpu::LineList lines_;
};

}  // namespace stridemesh::detail
