#include <algorithm>
#include <cerrno>

#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_commit.h>
#include <stridemesh/io/format/pending_save.h>
#include <stridemesh/io/format/permissions.h>
#include <stridemesh/io/format/series.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

/// Hugging Face's cache, DVC, git-annex and Ollama name a file by a hash of what it holds.
bool is_named_by_hash(const fs::path& file) {
  constexpr int kFewestDigits = 30;
  const std::string name = file.filename();
  const auto is_hex = [](unsigned char letter, bool) { return std::isxdigit(letter) != 0; };
  return std::search_n(name.begin(), name.end(), kFewestDigits, true, is_hex) != name.end();
}

/// A save to a link replaces the file behind it, as a plain write would. But a blob of a cache has
/// to keep its content, and there the link itself is replaced.
fs::path file_to_replace(const fs::path& given) {
  constexpr int kMostLinks = 40;
  fs::path path = given;
  std::error_code not_a_link;
  for (int n = 0; n < kMostLinks; ++n) {
    const fs::path next = fs::read_symlink(path, not_a_link);
    if (not_a_link) break;
    if (is_named_by_hash(next)) return given;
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

void make_folders(const SavePlan& plan, const fs::path& folder) {
  if (is_taken(folder)) return;
  make_folders(plan, folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) {
    fail_system(plan.op, plan.path, "create the file");
  }
  sync_folder(plan.op, folder.parent_path());
}

fs::path absolute_path(const SavePlan& plan) {
  std::error_code error;
  const fs::path path = fs::absolute(plan.path, error);
  if (error) fail_file(plan.op, plan.path, concat("cannot create the file: ", error.message()));
  return plan.is_folder ? without_slash(path) : path;
}

fs::path checked_target(const SavePlan& plan, const fs::path& path) {
  std::error_code error;
  refresh_name(path);
  if (plan.is_folder && is_taken(path) && !fs::is_directory(path, error)) {
    fail_file(plan.op, plan.path, "it is a file, not a folder");
  }
  for (const SavePlan::Output& file : plan.files) check_replaceable(plan.op, file.path);
  if (plan.format == Format::named) make_folders(plan, path.parent_path());
  // In a folder the links themselves are replaced: they may lead into a shared cache.
  return plan.is_folder ? path : file_to_replace(path);
}

/// A folder that is there may be a file system of its own, so it holds its drafts. One that is not
/// appears only when it is complete.
fs::path parent_of_drafts(const fs::path& target) {
  std::error_code ignored;
  return fs::is_directory(target, ignored) ? target : target.parent_path();
}

}  // namespace

PendingSave::PendingSave(const SavePlan& plan)
    : plan_(plan),
      path_(absolute_path(plan)),
      target_(checked_target(plan, path_)),
      drafts_(plan.op, parent_of_drafts(target_), plan.path) {
  std::int64_t bytes = 0;
  for (const SavePlan::Output& output : plan.files) bytes += output.size;
  drafts_.remove_abandoned(target_.parent_path(), bytes);
  if (plan.is_folder) {
    drafts_.remove_abandoned(target_, bytes);
    remove_strays(plan.op, target_);
  }

  for (std::size_t k = 0; k < plan.files.size(); ++k) {
    const SavePlan::Output& output = plan.files[k];
    File(plan.op, draft_path(drafts(), k), File::Mode::create, output.path).reserve(output.size);
  }
}

void PendingSave::commit(std::span<const std::uint64_t> checksums) {
  const std::vector<std::string> headers = plan_.headers(checksums);
  for (std::size_t k = 0; k < headers.size(); ++k) {
    // Another host may have written the rest of the header's last page.
    const File file = open_draft(plan_, drafts(), k, File::Mode::write_shared);
    file.write(0, std::as_bytes(std::span(headers[k])));
    file.sync();
  }
  if (plan_.is_folder) {
    commit_folder(plan_, drafts(), target_);
  } else {
    const fs::path draft = draft_path(drafts(), 0);
    Permissions({&target_, 1}).give_to(plan_.op, draft, plan_.path);
    move_file(plan_.op, draft, target_);
    sync_folder(plan_.op, target_.parent_path());
  }
  if (plan_.keep_last) remove_older(plan_.op, path_, *plan_.keep_last);
}

File open_draft(const SavePlan& plan, const fs::path& drafts, std::size_t file, File::Mode mode) {
  const fs::path draft = draft_path(drafts, file);
  refresh_name(draft);
  return {plan.op, draft, mode, plan.files[file].path};
}

}  // namespace stridemesh::detail
