#include <array>
#include <cerrno>
#include <cstring>

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/file_lock.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dense/trace_file.h>

namespace stridemesh::detail {
namespace {

// The first event spares all others the question of whether they need a comma.
constexpr std::string_view kTraceHead = R"({"traceEvents":[
{"ph":"M","name":"process_labels","pid":0,"args":{"labels":"stridemesh"}})";
constexpr std::string_view kTraceTail = "\n]}\n";

/// Locks on single bytes: one is held for each write, and all who have the file open share another.
enum class TraceLock : std::uint8_t { writing, open };

bool set_lock(int descriptor, TraceLock byte, short type, int command = F_OFD_SETLKW) {
  return lock_bytes(descriptor, command, type, static_cast<std::int64_t>(byte), 1);
}

bool write_with_tail(int descriptor, std::string_view text, off_t offset) {
  const std::array parts{iovec{const_cast<char*>(text.data()), text.size()},
                         iovec{const_cast<char*>(kTraceTail.data()), kTraceTail.size()}};
  return pwritev(descriptor, parts.data(), parts.size(), offset) ==
         std::ssize(text) + std::ssize(kTraceTail);
}

bool join_or_start_trace(int descriptor) {
  const bool has_locks = set_lock(descriptor, TraceLock::writing, F_WRLCK);
  const bool is_first = !has_locks || set_lock(descriptor, TraceLock::open, F_WRLCK, F_OFD_SETLK);
  if (is_first && (ftruncate(descriptor, 0) != 0 || !write_with_tail(descriptor, kTraceHead, 0))) {
    return false;
  }
  set_lock(descriptor, TraceLock::open, F_RDLCK);
  set_lock(descriptor, TraceLock::writing, F_UNLCK);
  return true;
}

}  // namespace

TraceFile::TraceFile(const std::string& path)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ >= 0 && join_or_start_trace(descriptor_)) return;
  const std::string reason = std::strerror(errno);
  if (descriptor_ >= 0) close(descriptor_);
  fail<IoError>("trace", "cannot write ", printable(path),
                ", which STRIDEMESH_TRACE names: ", reason);
}

TraceFile::~TraceFile() { close(descriptor_); }

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file.
void TraceFile::append(std::string_view events) noexcept {
  set_lock(descriptor_, TraceLock::writing, F_WRLCK);
  const off_t size = lseek(descriptor_, 0, SEEK_END);
  const off_t tail = size - std::ssize(kTraceTail);
  if (tail > 0 && !write_with_tail(descriptor_, events, tail) &&
      ftruncate(descriptor_, size) == 0) {
    write_with_tail(descriptor_, "", tail);
  }
  set_lock(descriptor_, TraceLock::writing, F_UNLCK);
}

}  // namespace stridemesh::detail
