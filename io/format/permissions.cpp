#include <algorithm>
#include <bit>

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <stridemesh/io/format/permissions.h>

namespace stridemesh::detail {
namespace {

constexpr const char* kAclName = "system.posix_acl_access";

std::string acl_of(const std::filesystem::path& file) {
  std::string acl(std::max<ssize_t>(::getxattr(file.c_str(), kAclName, nullptr, 0), 0), '\0');
  if (!acl.empty()) {
    acl.resize(std::max<ssize_t>(::getxattr(file.c_str(), kAclName, acl.data(), acl.size()), 0));
  }
  return acl;
}

}  // namespace

Permissions::Permissions(std::span<const std::filesystem::path> files) {
  int fewest_bits = 0;
  for (const std::filesystem::path& file : files) {
    struct stat status {};
    if (::stat(file.c_str(), &status) != 0) continue;
    mode_ &= status.st_mode;
    const int bits = std::popcount(status.st_mode & 0077);
    if (!empty_ && bits >= fewest_bits) continue;
    empty_ = false;
    fewest_bits = bits;
    user_ = status.st_uid;
    group_ = status.st_gid;
    acl_ = acl_of(file);
  }
}

void Permissions::give_to(std::string_view op, const std::filesystem::path& draft,
                          const std::filesystem::path& shown) const {
  if (empty_) return;
  const char* const path = draft.c_str();
  // Only root can pass on the owner, and only a member the group.
  const bool has_group = ::chown(path, user_, group_) == 0 || ::chown(path, -1, group_) == 0;
  ::removexattr(path, kAclName);  // One that the folder has handed down.
  const bool has_acl = acl_.empty() || ::setxattr(path, kAclName, acl_.data(), acl_.size(), 0) == 0;
  unsigned mode = mode_ | S_IWUSR;
  // Another group gets what everyone gets.
  if (!has_group || !has_acl) mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
  if (::chmod(path, mode) == 0) return;
  // A file system without modes gives every file the same one.
  struct stat status {};
  if (::stat(path, &status) != 0 || (status.st_mode & 0077 & ~mode_) != 0) {
    fail_system(op, shown, "keep the previous permissions");
  }
}

}  // namespace stridemesh::detail
