#include <cerrno>
#include <system_error>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dense/format/file.h>
#include <stridemesh/dense/format/text.h>

namespace stridemesh::detail {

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

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

File::File(std::string_view op, const std::filesystem::path& path, Mode mode,
           const std::filesystem::path& shown)
    : op_(op), shown_(shown.empty() ? path : shown) {
  check_path(op, path);
  // Without O_NONBLOCK, opening a pipe would wait for its other end.
  int flags = O_CLOEXEC | O_NONBLOCK | (mode == Mode::read ? O_RDONLY : O_WRONLY);
  if (mode == Mode::create) flags |= O_CREAT | O_EXCL;
  descriptor_ = Descriptor(::open(path.c_str(), flags, 0666));
  if (!descriptor_) {
    if (mode == Mode::write && errno == ENOENT) {
      fail("a rank does not see the new file; all ranks must save to one shared file system");
    }
    fail_system(op, shown_, mode == Mode::create ? "create the file" : "open the file");
  }
  struct stat status {};
  if (::fstat(descriptor(), &status) != 0) fail_system(op, shown_, "open the file");
  if (S_ISDIR(status.st_mode)) fail("it is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("it is not a regular file");
  stamp_ = {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void File::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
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
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_system(op_, shown_, "write");
    offset += count;
    bytes = bytes.subspan(count);
  }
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
