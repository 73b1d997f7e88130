#pragma once

// Zip archives, which .npz and torch.save files are.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

struct ZipEntry {
  std::int64_t offset = 0;  ///< Of its data, from the start of the file.
  std::int64_t stored_bytes = 0;
  std::int64_t bytes = 0;
  std::uint32_t crc = 0;
  bool is_deflated = false;

  /// torch.save writes zeros if it is told to skip the CRCs.
  bool has_crc() const { return crc != 0 || is_deflated; }
};

bool has_zip_magic(const File& file);

/// The directory of an archive. No two of its entries overlap.
class ZipArchive {
 public:
  struct Listed {
    ZipEntry entry;    ///< Its offset is still that of the local header.
    std::int64_t end;  ///< Where the next entry or the directory begins.
  };
  using Directory = std::map<std::string, Listed>;

  /// The archive is those bytes of `file`, which must outlive this.
  ZipArchive(const File& file, std::int64_t offset, std::int64_t bytes);

  const File& file() const { return file_; }
  const Directory& directory() const { return directory_; }
  /// Reads the entry's local header. Refuses a name that is not there.
  ZipEntry entry(const std::string& name) const;

 private:
  void read_directory(std::int64_t offset, std::int64_t bytes, std::uint64_t count);
  void check_disjoint(std::int64_t end);
  [[noreturn]] void refuse(std::string_view cause) const;

  const File& file_;
  std::int64_t offset_;
  Directory directory_;
};

/// The entry's bytes, as a file. A read of the last byte of a deflated one checks its CRC.
File open_entry(const File& file, const ZipEntry& entry);

/// Reads all of the entry, and refuses it unless it matches its CRC. Errors call it `what`.
void check_crc(const File& file, const ZipEntry& entry, std::string_view what);

}  // namespace stridemesh::detail
