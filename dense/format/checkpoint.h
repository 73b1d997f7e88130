#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/format/file.h>
#include <stridemesh/dense/format/file_info.h>

namespace stridemesh::detail {

enum class Format : std::uint8_t { npy, safetensors };

/// The checked headers of one file, or of all the files of a folder. It keeps none of them open.
class Checkpoint {
 public:
  Checkpoint(std::string_view op, const std::filesystem::path& path, Format format);

  const FileInfo& info() const { return info_; }

  /// The named tensors, or all, in stored order. Refuses a name that is not there.
  std::vector<TensorInfo> select(const std::optional<std::vector<std::string>>& names) const;

  /// Refuses a target for `tensor` that has another shape.
  void check_fits(const TensorInfo& tensor, const Dims& shape) const;

  /// Opens a file again, and refuses it if it has changed since its header was read.
  File open(std::size_t file) const;

 private:
  void add_file(const std::filesystem::path& path, const File& file, FileInfo contents);
  void add_indexed_files(const std::filesystem::path& index_path);

  std::string op_;
  std::filesystem::path path_;
  FileInfo info_;
  std::vector<FileStamp> stamps_;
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

}  // namespace stridemesh::detail
