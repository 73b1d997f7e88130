#pragma once

// Hugging Face's convention for a checkpoint in a folder.

#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// A checkpoint that fits in one file has no index.
inline constexpr std::string_view kOnlyFileName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";

inline constexpr std::size_t kTagDigits = 11;

/// "model-00001-of-00006.safetensors" for file 0 of 6. A `tag` of digits goes before the ending.
std::string numbered_file_name(std::size_t file, std::size_t count, std::string_view tag = {});
bool is_numbered_file_name(std::string_view name);

/// Whether it has the only file or an index, sound or not.
bool holds_model_files(const std::filesystem::path& folder);

struct FolderIndex {
  /// For each tensor, the file that holds it: a normal relative path that stays inside the folder.
  std::map<std::string, std::string> files;
  /// Set only while a save removes a model.safetensors that was a part of the previous checkpoint.
  bool supersedes = false;

  std::set<std::string> file_names() const;
  /// Whether a model.safetensors beside it is less than the checkpoint. If not, that file counts,
  /// as for Hugging Face's loaders.
  bool outranks_only_file() const;
};

/// Why an index may not list this path, or nothing. It is judged by the text alone.
std::string_view flaw_of_listed_path(std::string_view text);

FolderIndex read_index(const File& file);

std::string make_index(std::span<const TensorInfo> tensors, std::span<const std::string> files,
                       bool supersedes = false);

}  // namespace stridemesh::detail
