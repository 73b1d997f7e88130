#pragma once

#include <string>
#include <string_view>

#include <stridemesh/dense/format/file.h>

namespace stridemesh::detail {

/// A hidden folder beside `target`, for files that are not finished. It is locked, so saves to one
/// target take turns. It goes when this object dies; if the process is killed, with the next save.
class DraftFolder {
 public:
  DraftFolder(std::string_view op, const std::filesystem::path& target);
  DraftFolder(const DraftFolder&) = delete;
  DraftFolder& operator=(const DraftFolder&) = delete;
  ~DraftFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  bool try_lock(std::string_view op, const std::filesystem::path& target);
  void clear() const;

  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace stridemesh::detail
