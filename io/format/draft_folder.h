#pragma once

#include <optional>
#include <string_view>

#include <stridemesh/io/format/claim.h>

namespace stridemesh::detail {

/// A folder for the unfinished files of one save, in a hidden one that only this user can enter. It
/// goes when this object dies; if the process is killed, with a later save nearby.
class DraftFolder {
 public:
  /// Makes it under `parent`. Errors name `shown`.
  DraftFolder(std::string_view op, const std::filesystem::path& parent,
              const std::filesystem::path& shown);

  const std::filesystem::path& path() const { return path_; }

  /// Removes what killed saves left under `folder`, and under the folders beside it whose names
  /// differ only in their numbers, as step-100 and step-110 do. `bytes` is the size of this save.
  void remove_abandoned(const std::filesystem::path& folder, std::int64_t bytes) const;

 private:
  /// The hidden folder, which the last save to leave takes away.
  struct Area {
    std::filesystem::path path;
    ~Area();
  };

  Area area_;
  std::optional<Claim> claim_;
  std::filesystem::path path_;
};

}  // namespace stridemesh::detail
