#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <stridemesh/dense/descriptor.h>
#include <stridemesh/dense/error.h>

namespace stridemesh::detail {

/// Throws IoError: "[op] path: cause".
[[noreturn]] void fail_file(std::string_view op, const std::filesystem::path& path,
                            std::string_view cause);

/// The same for the system call that has just failed: "[op] path: cannot `action`: errno's text".
[[noreturn]] void fail_system(std::string_view op, const std::filesystem::path& path,
                              std::string_view action);

/// Refuses an empty path, and one with a NUL, at which the system would cut it short.
void check_path(std::string_view op, const std::filesystem::path& path);

/// Tells one version of a file from another.
struct FileStamp {
  using Time = std::pair<std::int64_t, std::int64_t>;

  std::uint64_t inode = 0;
  std::int64_t size = 0;
  Time modified;
  Time inode_changed;  ///< Also by a new or removed link, which leaves the bytes as they are.

  bool is_same_version(const FileStamp& other) const {
    return inode == other.inode && size == other.size && modified == other.modified;
  }
  friend bool operator==(const FileStamp&, const FileStamp&) = default;
};

/// Of a file or a folder. It is all zeros if there is none.
FileStamp stamp_of(const std::filesystem::path& path);

/// An open regular file. Every failure is an IoError that names the op and the file.
class File {
 public:
  enum class Mode : std::uint8_t {
    read,
    write,
    write_shared,  ///< Other hosts write other bytes of the file at the same time.
    create,
  };

  /// Errors name `shown` if there is one: users know a temporary by the file that it will become.
  File(std::string_view op, const std::filesystem::path& path, Mode mode = Mode::read,
       const std::filesystem::path& shown = {});

  /// Works out the bytes from `offset` on, with read_stored().
  using Decoder = std::function<void(const File&, std::int64_t offset, std::span<std::byte>)>;
  /// The same file, which reads as the `size` bytes that `decoder` makes of it. It is for one
  /// thread.
  File decoded(std::int64_t size, Decoder decoder) const;
  bool is_decoded() const { return decoder_ != nullptr; }

  const std::string& op() const { return op_; }
  const std::filesystem::path& shown() const { return shown_; }
  int descriptor() const { return descriptor_.get(); }
  /// As of when the file was opened.
  const FileStamp& stamp() const { return stamp_; }
  std::int64_t size() const { return decoder_ ? decoded_size_ : stamp_.size; }

  /// Refuses a file that has been written to since it had `stamp`, or that is another one.
  void check_unchanged(const FileStamp& stamp) const;

  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  /// The bytes on the disk, also of a decoded file.
  void read_stored(std::int64_t offset, std::span<std::byte> bytes) const;
  std::string read_text(std::int64_t offset, std::int64_t count) const;
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;

  /// Sets the size, and claims the space now if the file system can.
  void reserve(std::int64_t bytes) const;
  /// Returns once what was written through this object is on the disk.
  void sync() const;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... cause) const {
    fail_file(op_, shown_, concat(cause...));
  }

 private:
  File() = default;

  std::string op_;
  std::filesystem::path shown_;
  Descriptor descriptor_;
  FileStamp stamp_;
  bool locks_writes_ = false;
  Decoder decoder_;
  std::int64_t decoded_size_ = 0;
};

}  // namespace stridemesh::detail
