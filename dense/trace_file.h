#pragma once

#include <string>
#include <string_view>

namespace stridemesh::detail {

/// A file in Chrome's trace format that several processes add to. It is valid JSON after each
/// write.
class TraceFile {
 public:
  /// Empties the file, unless another process has it open.
  explicit TraceFile(const std::string& path);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  /// Each event has a comma before it. Those that the disk has no room for are dropped.
  void append(std::string_view events) noexcept;

 private:
  int descriptor_;
};

}  // namespace stridemesh::detail
