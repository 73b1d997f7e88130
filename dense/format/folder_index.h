#pragma once

// Hugging Face's convention for a checkpoint in a folder.

#include <map>
#include <span>
#include <string>
#include <string_view>

#include <stridemesh/dense/format/file.h>
#include <stridemesh/dense/format/file_info.h>

namespace stridemesh::detail {

/// A checkpoint that fits in one file has no index. If a folder has both, this file counts.
inline constexpr std::string_view kOnlyFileName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";

inline constexpr std::size_t kTagDigits = 11;

/// "model-00001-of-00006.safetensors" for file 0 of 6. A `tag` of digits goes before the ending.
std::string numbered_file_name(std::size_t file, std::size_t count, std::string_view tag = {});
bool is_numbered_file_name(std::string_view name);

/// For each tensor, the file that holds it: a relative path that stays inside the index's folder.
std::map<std::string, std::string> read_index(const File& file);

std::string make_index(std::span<const TensorInfo> tensors, std::span<const std::string> files);

}  // namespace stridemesh::detail
