#include <cerrno>

#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/io/format/draft_folder.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/series.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

fs::path area_under(const fs::path& folder) {
  return folder / concat(".stridemesh-drafts-", ::geteuid());
}

bool is_folder_of(unsigned user, const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == user;
}

}  // namespace

DraftFolder::Area::~Area() { ::rmdir(path.c_str()); }

DraftFolder::DraftFolder(std::string_view op, const fs::path& parent, const fs::path& shown)
    : area_{area_under(parent)} {
  constexpr int kMostTries = 1000;
  for (int tries = 0; !claim_; ++tries) {
    if (tries == kMostTries) fail_file(op, area_.path, "cannot create a file in it");
    if (::mkdir(area_.path.c_str(), 0700) != 0 && errno != EEXIST) {
      fail_system(op, shown, "create the file");
    }
    if (auto claim = Claim::try_make(op, area_.path, "", shown)) claim_.emplace(std::move(*claim));
  }
  if (!is_folder_of(claim_->user(), area_.path)) {
    fail_file(op, area_.path, "drafts go here, but it is not a folder of this user");
  }
  path_ = claim_->own_folder();
  if (::mkdir(path_.c_str(), 0777) != 0) fail_system(op, shown, "create the file");
}

void DraftFolder::remove_abandoned(const fs::path& folder, std::int64_t bytes) const {
  const auto sweep = [&](const fs::path& parent) {
    const fs::path area = area_under(parent);
    if (!is_folder_of(claim_->user(), area)) return;
    if (!claim_->sweep(area, "", std::chrono::hours(1))) ::rmdir(area.c_str());
  };
  sweep(folder);

  const std::string own = folder.filename();
  const std::string pattern = without_numbers(own);
  if (pattern == own) return;
  // A small save among very many folders must not spend its time looking through them.
  const std::size_t most = 256 + bytes / (256 << 10);
  for (const std::string& name : names_in(folder.parent_path(), most)) {
    if (name != own && without_numbers(name) == pattern) sweep(folder.parent_path() / name);
  }
}

}  // namespace stridemesh::detail
