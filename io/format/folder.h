#pragma once

// System calls on folders.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace stridemesh::detail {

/// At most `most` of the names in `folder`, in no order. There are none if it cannot be read.
std::vector<std::string> names_in(const std::filesystem::path& folder, std::size_t most = SIZE_MAX);

inline std::filesystem::path without_slash(const std::filesystem::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

/// Whether there is anything of that name, even a link that leads nowhere.
bool is_taken(const std::filesystem::path& path);

/// Makes this host look up `path` anew. NFS remembers for up to a minute which file a name stands
/// for, or that there is none, and so misses what another host has just saved.
void refresh_name(const std::filesystem::path& path);

/// Renames a draft, and replaces `target` if it is there.
void move_file(std::string_view op, const std::filesystem::path& draft,
               const std::filesystem::path& target);

/// Makes the changes to the names in `folder` last.
void sync_folder(std::string_view op, const std::filesystem::path& folder);

}  // namespace stridemesh::detail
