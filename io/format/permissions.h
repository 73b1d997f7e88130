#pragma once

#include <span>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

/// Who may use the files that a save replaces.
class Permissions {
 public:
  /// The owner, group and ACL of the most private of the files, and the mode bits that all have.
  /// Files that are not there do not count.
  explicit Permissions(std::span<const std::filesystem::path> files);

  bool empty() const { return empty_; }

  /// Passes them on, if there are any. What cannot be passed on makes `draft` more private, or is
  /// an error that names `shown`.
  void give_to(std::string_view op, const std::filesystem::path& draft,
               const std::filesystem::path& shown) const;

 private:
  bool empty_ = true;
  unsigned mode_ = 0777;
  unsigned user_ = 0;
  unsigned group_ = 0;
  std::string acl_;
};

}  // namespace stridemesh::detail
