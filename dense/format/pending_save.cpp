#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <set>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dense/format/folder_index.h>
#include <stridemesh/dense/format/pending_save.h>

namespace stridemesh::detail {
namespace {

namespace fs = std::filesystem;

/// Makes new names in `folder` last.
void sync_folder(std::string_view op, const fs::path& folder) {
  const Descriptor opened(::open((folder / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some folders may not be read, and some file systems have nothing to sync.
  if (opened && ::fsync(opened.get()) != 0 && errno != EINVAL) {
    fail_system(op, folder / ".", "write the folder to the disk");
  }
}

bool is_taken(const fs::path& path) {
  struct stat status {};
  return ::lstat(path.c_str(), &status) == 0;
}

/// A save to a link replaces the file behind it, as a plain write would.
fs::path behind_links(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code not_a_link;
  for (int n = 0; n < kMostLinks; ++n) {
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

/// A rename would replace a device or a read-only file without complaint.
void check_replaceable(std::string_view op, const fs::path& target) {
  struct stat status {};
  if (::stat(target.c_str(), &status) != 0) {
    if (errno == ENOENT && target.has_filename()) return;
    fail_system(op, target, "create the file");
  }
  if (S_ISDIR(status.st_mode)) fail_file(op, target, "it is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail_file(op, target, "it is not a regular file");
  if (::access(target.c_str(), W_OK) != 0) fail_system(op, target, "replace the file");
}

/// Calls `visit` with the name of each numbered file in `folder`.
template <class Visit>
void for_each_numbered_file(const fs::path& folder, Visit visit) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (is_numbered_file_name(name)) visit(name);
  }
}

/// Frees the room of tagged files that a killed save left and that the index does not list.
void remove_strays(std::string_view op, const fs::path& folder) {
  std::set<std::string> listed;
  try {
    for (const auto& entry : read_index(File(op, folder / kIndexName))) {
      listed.insert(fs::path(entry.second).filename());
    }
  } catch (const IoError&) {
    return;
  }
  for_each_numbered_file(folder, [&](const std::string& name) {
    const bool is_tagged = std::count(name.begin(), name.end(), '.') == 2;
    if (is_tagged && !listed.contains(name)) ::unlink((folder / name).c_str());
  });
}

}  // namespace

PendingSave::NewFolder::NewFolder(std::string_view op, fs::path path)
    : path_(std::move(path)), is_new_(::mkdir(path_.c_str(), 0777) == 0) {
  if (!is_new_ && errno != EEXIST) fail_system(op, path_, "create the folder");
  std::error_code ignored;
  if (!fs::is_directory(path_, ignored)) fail_file(op, path_, "it is a file, not a folder");
}

PendingSave::NewFolder::~NewFolder() {
  if (is_new_) ::rmdir(path_.c_str());
}

PendingSave::PendingSave(const SavePlan& plan)
    : plan_(plan), tag_(std::to_string(std::uint64_t{std::random_device()()} + 10'000'000'000)) {
  if (plan.is_folder) new_folder_.emplace(plan.op, plan.path);
  for (const SavePlan::Output& file : plan.files) {
    check_replaceable(plan.op, file.path);
    // In a folder the links themselves are replaced: they may lead into a shared cache.
    const fs::path target = plan.is_folder ? file.path : behind_links(file.path);
    folder_ = target.parent_path();
    names_.push_back(target.filename());
  }
  drafts_.emplace(plan.op, folder_ / (plan.is_folder ? kOnlyFileName : names_.front()));
  prefix_ = fs::absolute(drafts_->path() / concat(tag_, "-"));
  if (plan.is_folder) remove_strays(plan.op, folder_);

  for (std::size_t k = 0; k < plan.files.size(); ++k) {
    const SavePlan::Output& output = plan.files[k];
    const File file = create(concat(prefix_, k), output.path, output.header);
    file.reserve(output.size);
    file.sync();
  }
}

File PendingSave::create(const std::string& draft, const fs::path& target,
                         std::string_view text) const {
  File file(plan_.op, draft, File::Mode::create, target);
  struct stat previous {};
  if (::stat(target.c_str(), &previous) == 0) {
    ::fchmod(file.descriptor(), (previous.st_mode & 0777) | S_IWUSR);
  }
  file.write(0, std::as_bytes(std::span(text)));
  return file;
}

void PendingSave::move(const std::string& draft, const fs::path& target) const {
  if (::rename(draft.c_str(), target.c_str()) != 0) {
    fail_system(plan_.op, target, "put the file in place");
  }
}

void PendingSave::commit() {
  std::vector<std::string> names = names_;
  if (names.size() == 1) {
    move(concat(prefix_, 0), folder_ / names.front());
  } else {
    names = commit_numbered_files();
    // Until here a previous checkpoint in one file hides the index.
    const fs::path only_file = folder_ / kOnlyFileName;
    if (::unlink(only_file.c_str()) != 0 && errno != ENOENT) {
      fail_system(plan_.op, only_file, "remove the previous file");
    }
    names.emplace_back(kIndexName);
  }
  sync_folder(plan_.op, folder_);
  if (plan_.is_folder) {
    sync_folder(plan_.op, folder_ / "..");
    remove_previous(names);
  }
}

void PendingSave::publish_index(const std::vector<std::string>& names) const {
  const std::string draft = prefix_ + "index";
  create(draft, folder_ / kIndexName, make_index(plan_.tensors, names)).sync();
  sync_folder(plan_.op, folder_);  // The files reach the disk before the index that lists them.
  move(draft, folder_ / kIndexName);
}

// Note [Replacing a folder]
// Only one rename is atomic, so the index is what switches checkpoints, and no file that the index
// lists is ever touched. If the previous files have the names that the new ones need, the new ones
// enter under tagged names and the index switches to those. That frees the plain names, which
// become hard links, and the index switches again. Returns the names that the index ends up with.
std::vector<std::string> PendingSave::commit_numbered_files() const {
  const bool collides = std::any_of(names_.begin(), names_.end(),
                                    [&](const auto& name) { return is_taken(folder_ / name); });
  std::vector<std::string> entered = names_;
  std::size_t moved = 0;
  try {
    for (; moved < entered.size(); ++moved) {
      if (collides) entered[moved] = numbered_file_name(moved, entered.size(), tag_);
      move(concat(prefix_, moved), folder_ / entered[moved]);
    }
    publish_index(entered);
  } catch (const IoError&) {
    for (std::size_t k = 0; k < moved; ++k) ::unlink((folder_ / entered[k]).c_str());
    throw;
  }
  sync_folder(plan_.op, folder_);
  if (!collides) return entered;

  // The new checkpoint is in place, so from here on a failure costs only the plain names.
  for (std::size_t k = 0; k < entered.size(); ++k) {
    const fs::path plain = folder_ / names_[k];
    ::unlink(plain.c_str());
    if (::link((folder_ / entered[k]).c_str(), plain.c_str()) != 0) return entered;
  }
  try {
    publish_index(names_);
    sync_folder(plan_.op, folder_);
    return names_;
  } catch (const IoError&) {
    // Either index may be the one that lasts.
    entered.insert(entered.end(), names_.begin(), names_.end());
    return entered;
  }
}

void PendingSave::remove_previous(const std::vector<std::string>& kept) const {
  const auto remove_unless_kept = [&](const std::string& name) {
    if (std::find(kept.begin(), kept.end(), name) == kept.end()) ::unlink((folder_ / name).c_str());
  };
  remove_unless_kept(std::string(kIndexName));
  for_each_numbered_file(folder_, remove_unless_kept);
}

File open_draft(const SavePlan& plan, const std::string& draft_prefix, std::size_t file) {
  return {plan.op, concat(draft_prefix, file), File::Mode::write, plan.files[file].path};
}

}  // namespace stridemesh::detail
