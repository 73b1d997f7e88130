#include <cerrno>
#include <cstdio>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/folder.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

Descriptor open_folder(const fs::path& folder) {
  const char* const path = folder.empty() ? "." : folder.c_str();
  return Descriptor(::open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

}  // namespace

std::vector<std::string> names_in(const fs::path& folder, std::size_t most) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end;
       !error && entry != end && names.size() < most; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return names;
}

bool is_taken(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0;
}

// Opening a folder makes the client ask the server whether it has changed.
void refresh_name(const fs::path& path) {
  const fs::path folder = path.parent_path();
  if (open_folder(folder) || folder == path) return;
  refresh_name(folder);
  open_folder(folder);
}

void move_file(std::string_view op, const fs::path& draft, const fs::path& target) {
  if (::rename(draft.c_str(), target.c_str()) != 0) {
    fail_system(op, target, "put the file in place");
  }
}

void sync_folder(std::string_view op, const fs::path& folder) {
  const Descriptor opened = open_folder(folder);
  // Some folders may not be read, and some file systems have nothing to sync.
  if (opened && ::fsync(opened.get()) != 0 && errno != EINVAL) {
    fail_system(op, folder, "write the folder to the disk");
  }
}

}  // namespace stridemesh::detail
