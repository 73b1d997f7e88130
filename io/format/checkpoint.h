#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/contents.h>

namespace stridemesh::detail {

/// A file or folder that is being loaded. It keeps the files open, so a save that replaces them
/// does not disturb the load. It is for one thread.
class Checkpoint {
 public:
  using Names = std::vector<std::string_view>;

  /// Where only a few `names` are needed, the headers are kept for the next such load.
  Checkpoint(std::string_view op, const std::filesystem::path& path, Format format,
             const std::optional<Names>& names = std::nullopt);

  const std::string& op() const { return op_; }
  const std::filesystem::path& path() const { return path_; }
  const std::shared_ptr<const Contents>& contents() const { return contents_; }
  const FileInfo& info() const { return contents_->info; }

  /// The index of the tensor that has this name or alias. Refuses one that cannot be read.
  std::optional<std::size_t> find(std::string_view name) const;
  /// The same, but it refuses a name that is not there.
  std::size_t at(std::string_view name) const;
  /// The given names, or all, each once and with its tensor.
  std::map<std::string, const TensorInfo*> select(const std::optional<Names>& names) const;

  /// Whether the tensor's elements are simply packed where its TensorInfo says.
  bool is_plain(std::size_t tensor) const { return chunks_of(tensor) == nullptr; }
  /// Visits disjoint boxes that cover at least `bounds` of a tensor. They come one at a time, as
  /// they may lie in more files than a process can have open.
  void for_each_box(std::size_t tensor, const Bounds& bounds,
                    const std::function<void(const StoredBox&)>& visit) const;
  /// Checks the zip entries that hold a tensor, and returns whether it lies only in such as have a
  /// CRC. Deflated ones are also checked whenever they are read to their end.
  bool check_crcs(std::size_t tensor, bool also_deflated) const;
  /// The file whose header was read. Who has read from it calls check_unchanged() with its stamp().
  std::shared_ptr<const File> open(std::size_t file) const;

 private:
  bool try_reuse(std::shared_ptr<const Contents> kept, const Names& names);
  const std::vector<Chunk>* chunks_of(std::size_t tensor) const;

  std::string op_;
  std::filesystem::path path_;
  std::shared_ptr<const Contents> contents_;
  OpenFiles files_;
  /// The next block of a compressed chunk goes on where the last one ended.
  mutable std::pair<const Chunk*, StoredBox> last_located_{};
  /// The inode and offset of each entry that is known to match its CRC. Views share them.
  mutable std::set<std::pair<std::uint64_t, std::int64_t>> checked_entries_;
};

/// Tells an .npy file from all others.
Format format_of(std::string_view op, const std::filesystem::path& path);

std::optional<Checkpoint::Names> as_names(const std::optional<std::vector<std::string>>& names);

/// "tensor 'name'" for messages, or "the array" for the nameless one of an .npy file.
std::string describe(const TensorInfo& tensor);

}  // namespace stridemesh::detail
