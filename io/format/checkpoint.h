#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/file_info.h>
#include <stridemesh/io/format/folder_index.h>

namespace stridemesh::detail {

enum class Format : std::uint8_t { npy, safetensors };

/// The checked headers of one file, or of all the files of a folder. It keeps them open, so a save
/// that replaces them does not disturb a load.
class Checkpoint {
 public:
  Checkpoint(std::string_view op, const std::filesystem::path& path, Format format);

  const std::filesystem::path& path() const { return path_; }
  const FileInfo& info() const { return info_; }
  /// Of each file, as of when its header was read.
  const std::vector<FileStamp>& stamps() const { return stamps_; }

  /// The named tensors, or all, in stored order. Refuses a name that is not there.
  std::vector<TensorInfo> select(const std::optional<std::vector<std::string>>& names) const;

  struct Match {
    std::vector<TensorInfo> tensors;  ///< Those that have a target, in stored order.
    SkippedKeys skipped;
  };
  /// Finds the tensors for `targets`, of which the names, dtypes and shapes are given. Refuses a
  /// target of another shape, and a cast of quantized weights whose scales have no target.
  Match match(std::span<const TensorInfo> targets, bool strict) const;

  /// The file whose header was read. Who has read from it calls check_unchanged() with its stamp().
  std::shared_ptr<const File> open(std::size_t file) const;

 private:
  void add_file(const std::filesystem::path& path, File file, FileInfo contents);
  void add_safetensors_file(const std::filesystem::path& path);
  void add_folder();
  void add_indexed_files(const std::filesystem::path& index_path, const FileStamp& stamp,
                         const FolderIndex& index);

  std::string op_;
  std::filesystem::path path_;
  FileInfo info_;
  std::vector<FileStamp> stamps_;
  std::vector<std::shared_ptr<const File>> files_;  // Null where descriptors ran short.
};

/// "tensor 'name'" for messages, or "the array" for the nameless one of an .npy file.
std::string describe(const TensorInfo& tensor);

/// The keys, in the form that Checkpoint::select() takes.
template <class Tensor>
std::vector<std::string> names_of(const std::map<std::string, Tensor>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& entry : tensors) names.push_back(entry.first);
  return names;
}

/// The names, dtypes and shapes of DenseTensors or DistTensors.
template <class Tensor>
std::vector<TensorInfo> infos_of(const std::map<std::string, Tensor>& tensors) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, x] : tensors) infos.push_back({name, x.dtype(), x.shape()});
  return infos;
}

}  // namespace stridemesh::detail
