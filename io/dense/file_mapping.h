#pragma once

#include <csignal>
#include <cstddef>
#include <cstdint>

#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

/// Bytes of a file, mapped for one thread to read. If the file is cut short under it, a touch would
/// end the process with SIGBUS. So that signal is handled while any mapping lives: this one then
/// reads as zeros and is_lost(). Other faults go to the handler that was there before.
class FileMapping {
 public:
  /// `offset` is a multiple of the page size. A thread's mappings die in reverse order.
  FileMapping(const File& file, std::int64_t offset, std::int64_t bytes);
  FileMapping(const FileMapping&) = delete;
  FileMapping& operator=(const FileMapping&) = delete;
  ~FileMapping();

  /// Null if the file cannot be mapped.
  std::byte* data() const { return data_; }
  bool is_lost() const;

 private:
  static void on_bus_error(int number, siginfo_t* info, void* context);

  std::byte* data_ = nullptr;
  std::byte* base_ = nullptr;  // The mapping is wider than what was asked for.
  std::int64_t bytes_ = 0;
  FileMapping* outer_ = nullptr;
  sigset_t blocked_before_{};
  volatile std::sig_atomic_t is_lost_ = 0;
};

}  // namespace stridemesh::detail
