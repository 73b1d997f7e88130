#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dense/file_lock.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kChanged = "the file was changed while it was being loaded";

Descriptor open_without_hanging(const std::filesystem::path& path, int flags) {
  // Without O_NONBLOCK, opening a pipe would wait for its other end. With it, a regular file is
  // refused while a file server holds a lease on it.
  Descriptor opened(::open(path.c_str(), flags | O_NONBLOCK, 0666));
  return opened || errno != EWOULDBLOCK ? std::move(opened)
                                        : Descriptor(::open(path.c_str(), flags, 0666));
}

/// Asks the server of a network file system, not this host's cache.
bool read_status(int descriptor, struct statx& status) {
  return ::statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status) ==
         0;
}

FileStamp stamp_from(const struct statx& status) {
  return {status.stx_ino,
          static_cast<std::int64_t>(status.stx_size),
          {status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec},
          {status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec}};
}

}  // namespace

void fail_file(std::string_view op, const std::filesystem::path& path, std::string_view cause) {
  fail<IoError>(op, printable(path.native()), ": ", cause);
}

void fail_system(std::string_view op, const std::filesystem::path& path, std::string_view action) {
  const std::string reason = std::generic_category().message(errno);
  fail_file(op, path, concat("cannot ", action, ": ", reason));
}

void check_path(std::string_view op, const std::filesystem::path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    fail<ValueError>(op, in_quotes(path.native()), " is not a path");
  }
}

FileStamp stamp_of(const std::filesystem::path& path) {
  struct statx status {};
  ::statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status);
  return stamp_from(status);
}

// Note [Writes from several hosts]
// An NFS client widens a write to the whole page that it has cached, and so puts stale bytes over
// another host's. It does not while the bytes are locked, nor for a file opened with O_DSYNC. Locks
// cost next to nothing on a local disk, so O_DSYNC is only for file systems that have none.
File::File(std::string_view op, const std::filesystem::path& path, Mode mode,
           const std::filesystem::path& shown)
    : op_(op), shown_(shown.empty() ? path : shown) {
  check_path(op, path);
  int flags = O_CLOEXEC | (mode == Mode::read ? O_RDONLY : O_WRONLY);
  if (mode == Mode::create) flags |= O_CREAT | O_EXCL;
  descriptor_ = open_without_hanging(path, flags);
  if (descriptor_ && mode == Mode::write_shared) {
    locks_writes_ = lock_bytes(descriptor(), F_OFD_GETLK, F_WRLCK, 0, 1);
    if (!locks_writes_) descriptor_ = open_without_hanging(path, flags | O_DSYNC);
  }
  if (!descriptor_) {
    if (mode == Mode::write_shared && errno == ENOENT) {
      fail(
          "the new file was removed, or a rank does not see it; all ranks must save to one shared "
          "file system");
    }
    fail_system(op, shown_, mode == Mode::create ? "create the file" : "open the file");
  }
  struct statx status {};
  if (!read_status(descriptor(), status)) fail_system(op, shown_, "open the file");
  if (S_ISDIR(status.stx_mode)) fail("it is a folder, not a file");
  if (!S_ISREG(status.stx_mode)) fail("it is not a regular file");
  stamp_ = stamp_from(status);
}

void File::check_unchanged(const FileStamp& stamp) const {
  struct statx status {};
  if (!read_status(descriptor(), status)) {
    if (errno == ESTALE) fail(kChanged);
    fail_system(op_, shown_, "read");
  }
  if (!stamp_from(status).is_same_version(stamp)) fail(kChanged);
}

File File::decoded(std::int64_t size, Decoder decoder) const {
  File file;
  file.descriptor_ = Descriptor(::fcntl(descriptor(), F_DUPFD_CLOEXEC, 0));
  if (!file.descriptor_) fail_system(op_, shown_, "open the file");
  file.op_ = op_;
  file.shown_ = shown_;
  file.stamp_ = stamp_;
  file.decoder_ = std::move(decoder);
  file.decoded_size_ = size;
  return file;
}

void File::read(std::int64_t offset, std::span<std::byte> bytes) const {
  if (!decoder_) return read_stored(offset, bytes);
  if (std::ssize(bytes) > size() - offset) fail("the data is cut off before byte ", size());
  decoder_(*this, offset, bytes);
}

void File::read_stored(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0 && errno == ESTALE) fail(kChanged);
    if (count < 0) fail_system(op_, shown_, "read");
    if (count == 0) fail("the file is cut off before byte ", offset);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string File::read_text(std::int64_t offset, std::int64_t count) const {
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::write(std::int64_t offset, std::span<const std::byte> bytes) const {
  const auto set_lock = [this, offset, length = std::ssize(bytes)](short type) {
    if (locks_writes_ && length > 0 &&
        !lock_bytes(descriptor(), F_OFD_SETLKW, type, offset, length)) {
      fail_system(op_, shown_, "lock the bytes to write");
    }
  };
  set_lock(F_WRLCK);
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_system(op_, shown_, "write");
    offset += count;
    bytes = bytes.subspan(count);
  }
  set_lock(F_UNLCK);
}

void File::reserve(std::int64_t bytes) const {
  if (::fallocate(descriptor(), 0, 0, bytes) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || ::ftruncate(descriptor(), bytes) != 0) {
    fail_system(op_, shown_, "make room for the file");
  }
}

void File::sync() const {
  if (::fsync(descriptor()) != 0) fail_system(op_, shown_, "write to the disk");
}

}  // namespace stridemesh::detail
