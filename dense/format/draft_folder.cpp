#include <cerrno>
#include <chrono>
#include <thread>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dense/format/draft_folder.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

DraftFolder::DraftFolder(std::string_view op, const fs::path& target) {
  using namespace std::chrono_literals;
  constexpr std::size_t kLongestStem = 200;  // A name has at most 255 bytes.
  const std::string stem = target.filename().native().substr(0, kLongestStem);
  path_ = target.parent_path() / concat(".", stem, ".saving");

  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!try_lock(op, target)) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail_file(op, target, "another save to it has not ended after a minute");
    }
    std::this_thread::sleep_for(5ms);
  }
  clear();
}

DraftFolder::~DraftFolder() {
  clear();
  ::rmdir(path_.c_str());
}

bool DraftFolder::try_lock(std::string_view op, const fs::path& target) {
  if (::mkdir(path_.c_str(), 0777) != 0 && errno != EEXIST) {
    fail_system(op, target, "create the file");
  }
  lock_ = Descriptor(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!lock_ && errno == ENOENT) return false;
  if (!lock_) fail_system(op, path_, "open the folder");
  // A file system that has no locks still saves.
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  // The save before may have removed the folder between our open() and our flock().
  struct stat locked {};
  struct stat current {};
  return ::fstat(lock_.get(), &locked) == 0 && ::lstat(path_.c_str(), &current) == 0 &&
         locked.st_ino == current.st_ino;
}

void DraftFolder::clear() const {
  std::error_code error;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    ::unlinkat(lock_.get(), entry->path().filename().c_str(), 0);
  }
}

}  // namespace stridemesh::detail
