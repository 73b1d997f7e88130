#pragma once

// What other libraries call the weights in a model's folder.

#include <filesystem>
#include <string_view>

namespace stridemesh::detail {

/// The file or index to load from a folder that has neither model.safetensors nor its index.
/// Refuses a folder with none, or with several that are not known to hold the same model.
std::filesystem::path find_foreign_checkpoint(std::string_view op,
                                              const std::filesystem::path& folder);

/// Whether the file is named like one of several that make up a checkpoint.
bool is_part_name(std::string_view name);

}  // namespace stridemesh::detail
