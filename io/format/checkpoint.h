#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/transfer/bounds.h>
#include <stridemesh/io/format/contents.h>

namespace stridemesh::detail {

/// Where the elements of a box of a tensor lie: packed, from byte `offset` of a file.
struct StoredBox {
  std::shared_ptr<const File> file;
  std::int64_t offset;
  Dims origin;  ///< Of the box.
  Dims shape;
  Dims order;  ///< The dims, from the outermost in the file.
  bool big_endian = false;
};

/// All of `tensor`, as its TensorInfo places it.
StoredBox stored_box(const TensorInfo& tensor, std::shared_ptr<const File> file = nullptr);

/// A file or folder that is being loaded. It keeps the files open, so a save that replaces them
/// does not disturb the load.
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

  /// Disjoint boxes that cover at least `bounds` of a tensor.
  std::vector<StoredBox> boxes(std::size_t tensor, const Bounds& bounds) const;
  /// The file whose header was read. Who has read from it calls check_unchanged() with its stamp().
  std::shared_ptr<const File> open(std::size_t file) const;

 private:
  bool try_reuse(std::shared_ptr<const Contents> kept, const Names& names);

  std::string op_;
  std::filesystem::path path_;
  std::shared_ptr<const Contents> contents_;
  OpenFiles files_;
};

std::optional<Checkpoint::Names> as_names(const std::optional<std::vector<std::string>>& names);

/// "tensor 'name'" for messages, or "the array" for the nameless one of an .npy file.
std::string describe(const TensorInfo& tensor);

}  // namespace stridemesh::detail
