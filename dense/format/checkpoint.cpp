#include <set>

#include <stridemesh/dense/format/checkpoint.h>
#include <stridemesh/dense/format/folder_index.h>
#include <stridemesh/dense/format/npy_header.h>
#include <stridemesh/dense/format/safetensors_header.h>
#include <stridemesh/dense/format/text.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

File open_unchanged(std::string_view op, const fs::path& path, const FileStamp& stamp) {
  File file(op, path);
  if (file.stamp() != stamp) file.fail("the file was changed while it was being loaded");
  return file;
}

/// The safetensors file or the index that `path` stands for.
fs::path entry_point(std::string_view op, const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  for (const std::string_view name : {kOnlyFileName, kIndexName}) {
    if (fs::symlink_status(path / name, ignored).type() != fs::file_type::not_found) {
      return path / name;
    }
  }
  fail_file(op, path, concat("the folder has neither ", kOnlyFileName, " nor ", kIndexName));
}

}  // namespace

Checkpoint::Checkpoint(std::string_view op, const fs::path& path, Format format)
    : op_(op), path_(path) {
  check_path(op, path);
  if (format == Format::npy) {
    const File file(op, path);
    add_file(path, file, {{}, {read_npy_header(file)}, {}});
  } else if (const fs::path entry = entry_point(op, path); entry.extension() == ".json") {
    add_indexed_files(entry);
  } else {
    const File file(op, entry);
    add_file(entry, file, read_safetensors_header(file));
  }
}

void Checkpoint::add_file(const fs::path& path, const File& file, FileInfo contents) {
  for (TensorInfo& tensor : contents.tensors) {
    tensor.file = info_.files.size();
    info_.tensors.push_back(std::move(tensor));
  }
  info_.metadata.merge(contents.metadata);
  info_.files.push_back(path);
  stamps_.push_back(file.stamp());
}

void Checkpoint::add_indexed_files(const fs::path& index_path) {
  const File index(op_, index_path);
  std::map<std::string, std::set<std::string>> names_by_file;
  for (const auto& [name, file_name] : read_index(index)) names_by_file[file_name].insert(name);

  for (auto& listed : names_by_file) {
    std::set<std::string>& names = listed.second;
    const fs::path path = index_path.parent_path() / listed.first;
    const File file(op_, path);
    FileInfo contents = read_safetensors_header(file);
    std::erase_if(contents.tensors, [&](const TensorInfo& t) { return names.erase(t.name) == 0; });
    if (!names.empty()) {
      file.fail("it lacks tensor ", in_quotes(*names.begin()), ", which the index puts in it");
    }
    add_file(path, file, std::move(contents));
  }
  // A save replaces the index before any file that it lists, so these files belong together.
  open_unchanged(op_, index_path, index.stamp());
}

std::vector<TensorInfo> Checkpoint::select(
    const std::optional<std::vector<std::string>>& names) const {
  if (!names) return info_.tensors;
  std::set<std::string_view> missing(names->begin(), names->end());
  std::vector<TensorInfo> tensors;
  for (const TensorInfo& tensor : info_.tensors) {
    if (missing.erase(tensor.name) > 0) tensors.push_back(tensor);
  }
  if (!missing.empty()) {
    fail<ValueError>(op_, printable(path_.native()), " has no tensor ",
                     in_quotes(*missing.begin()));
  }
  return tensors;
}

void Checkpoint::check_fits(const TensorInfo& tensor, const Dims& shape) const {
  if (tensor.shape != shape) {
    fail<ValueError>(op_, describe(tensor), " in ", printable(path_.native()), " has shape ",
                     tensor.shape, ", but its target has shape ", shape);
  }
}

File Checkpoint::open(std::size_t file) const {
  return open_unchanged(op_, info_.files[file], stamps_[file]);
}

std::string describe(const TensorInfo& tensor) {
  return tensor.name.empty() ? "the array" : "tensor " + in_quotes(tensor.name);
}

}  // namespace detail

FileInfo inspect(const fs::path& path) {
  constexpr std::string_view kOp = "inspect";
  std::error_code ignored;
  const bool is_npy =
      !fs::is_directory(path, ignored) &&
      (detail::has_npy_magic(detail::File(kOp, path)) || path.extension() == ".npy");
  return detail::Checkpoint(kOp, path, is_npy ? detail::Format::npy : detail::Format::safetensors)
      .info();
}

}  // namespace stridemesh
