// Note [Replacing a folder]
//
// Only one rename is atomic, so the index is what switches checkpoints, and no file that the index
// lists is ever touched. If the previous files have the names that the new ones need, the new ones
// enter under tagged names and the index switches to those. That frees the plain names, which
// become hard links, and the index switches again.

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <random>
#include <set>

#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/io/format/claim.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_commit.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/permissions.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

/// An index of the previous shards whose names are not ours. Once their own index has been
/// replaced, only this tells the save after a killed one that they are stale.
constexpr std::string_view kStaleListName = ".stridemesh-stale";

/// A save also replaces a checkpoint whose index is broken.
std::optional<FolderIndex> read_index_if_any(std::string_view op, const fs::path& path) {
  try {
    return read_index(File(op, path));
  } catch (const IoError&) {
    return std::nullopt;
  }
}

/// Whether a file that an index lists is a shard, and lies in `folder` with no link on the way.
bool is_own_shard(const fs::path& folder, const fs::path& name) {
  std::error_code ignored;
  fs::path path = folder;
  for (const fs::path& step : name.parent_path()) {
    if (fs::is_symlink(path /= step, ignored)) return false;
  }
  return name.extension() == ".safetensors";
}

void write_synced(std::string_view op, const fs::path& path, const fs::path& shown,
                  std::string_view text) {
  const File file(op, path, File::Mode::create, shown);
  file.write(0, std::as_bytes(std::span(text)));
  file.sync();
}

std::vector<std::string> final_names(const SavePlan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.files.size());
  for (const SavePlan::Output& file : plan.files) names.push_back(file.path.filename());
  return names;
}

/// Puts a checkpoint into a folder that is there, while the other saves to it wait.
class Replacement {
 public:
  /// The new files have their final names in `drafts`.
  Replacement(const SavePlan& plan, fs::path drafts, fs::path folder)
      : plan_(plan),
        drafts_(std::move(drafts)),
        folder_(std::move(folder)),
        names_(final_names(plan)),
        turn_(take_turn(plan.op, folder_)),
        old_index_(read_index_if_any(plan.op, folder_ / kIndexName)),
        previous_(find_previous()),
        permissions_(in_folder(previous_)) {}

  void run() const {
    for (const std::string& name : names_) {
      permissions_.give_to(plan_.op, drafts_ / name, plan_.path / name);
    }
    list_stale_shards();
    // A previous checkpoint of which model.safetensors is only a part cannot be left by replacing
    // or removing that file.
    const bool supersedes = old_index_ && old_index_->outranks_only_file();
    std::vector<std::string> kept = names_;
    if (names_.size() == 1 && !supersedes) {
      move_file(plan_.op, drafts_ / names_.front(), folder_ / names_.front());
      sync_folder(plan_.op, folder_);
    } else {
      kept = switch_index(supersedes);
    }
    remove_previous(kept);
  }

 private:
  std::set<std::string> find_previous() const {
    std::set<std::string> names{std::string(kOnlyFileName)};
    for (const std::string& name : names_in(folder_)) {
      if (is_numbered_file_name(name)) names.insert(name);
    }
    for (const auto& index : {old_index_, read_index_if_any(plan_.op, folder_ / kStaleListName)}) {
      if (!index) continue;
      for (const std::string& name : index->file_names()) {
        if (is_own_shard(folder_, name)) names.insert(name);
      }
    }
    return names;
  }

  std::vector<fs::path> in_folder(const std::set<std::string>& names) const {
    std::vector<fs::path> paths;
    paths.reserve(names.size());
    for (const std::string& name : names) paths.push_back(folder_ / name);
    return paths;
  }

  void list_stale_shards() const {
    std::vector<TensorInfo> entries;
    std::vector<std::string> names;
    for (const std::string& name : previous_) {
      if (name == kOnlyFileName || is_numbered_file_name(name)) continue;
      entries.push_back({name, DType::uint8, {0}, names.size()});
      names.push_back(name);
    }
    if (!names.empty()) publish(kStaleListName, make_index(entries, names));
  }

  void publish(std::string_view name, std::string_view text) const {
    const fs::path draft = drafts_ / "next";
    const fs::path target = folder_ / name;
    write_synced(plan_.op, draft, plan_.path / name, text);
    const Permissions own({&target, 1});
    (own.empty() ? permissions_ : own).give_to(plan_.op, draft, plan_.path / name);
    sync_folder(plan_.op, folder_);  // The files reach the disk before the index that lists them.
    move_file(plan_.op, draft, target);
  }

  void remove(std::string_view name) const {
    if (::unlink((folder_ / name).c_str()) != 0 && errno != ENOENT && errno != EISDIR) {
      fail_system(plan_.op, plan_.path / name, "remove the previous file");
    }
  }

  /// Returns the files that have to stay.
  std::vector<std::string> switch_index(bool supersedes) const {
    const bool is_tagged = supersedes || std::ranges::any_of(names_, [&](const std::string& name) {
                             return is_taken(folder_ / name);
                           });
    const std::string tag = std::to_string(std::uint64_t{std::random_device()()} + 10'000'000'000);
    std::vector<std::string> entered = names_;
    std::size_t moved = 0;
    try {
      for (; moved < entered.size(); ++moved) {
        if (is_tagged) entered[moved] = numbered_file_name(moved, entered.size(), tag);
        move_file(plan_.op, drafts_ / names_[moved], folder_ / entered[moved]);
      }
      publish(kIndexName, make_index(plan_.tensors, entered, supersedes));
    } catch (const IoError&) {
      for (std::size_t k = 0; k < moved; ++k) ::unlink((folder_ / entered[k]).c_str());
      throw;
    }
    sync_folder(plan_.op, folder_);
    remove(kOnlyFileName);  // Until here it hides an ordinary index.
    if (supersedes) publish(kIndexName, make_index(plan_.tensors, entered));
    sync_folder(plan_.op, folder_);
    if (is_tagged) return take_plain_names(std::move(entered));
    entered.emplace_back(kIndexName);
    return entered;
  }

  /// The new checkpoint is in place, so a failure here costs only the plain names.
  std::vector<std::string> take_plain_names(std::vector<std::string> tagged) const {
    std::vector<std::string> plain = names_;
    std::size_t linked = 0;
    for (; linked < plain.size(); ++linked) {
      const fs::path path = folder_ / plain[linked];
      ::unlink(path.c_str());
      if (::link((folder_ / tagged[linked]).c_str(), path.c_str()) != 0) break;
    }
    tagged.emplace_back(kIndexName);
    if (linked < plain.size()) return tagged;
    try {
      if (names_.size() > 1) {
        publish(kIndexName, make_index(plan_.tensors, names_));
        plain.emplace_back(kIndexName);
      }
      sync_folder(plan_.op, folder_);
    } catch (const IoError&) {
      plain.insert(plain.end(), tagged.begin(), tagged.end());  // Either index may be what lasts.
    }
    return plain;
  }

  void remove_previous(const std::vector<std::string>& kept) const {
    // On some file systems, names that differ only in case are one file.
    const auto is_before = [](const std::string& a, const std::string& b) {
      return ::strcasecmp(a.c_str(), b.c_str()) < 0;
    };
    const std::set<std::string, decltype(is_before)> staying(kept.begin(), kept.end(), is_before);
    std::vector<std::string> names{std::string(kIndexName)};
    names.insert(names.end(), previous_.begin(), previous_.end());
    for (const std::string& name : names_in(folder_)) {
      if (is_numbered_file_name(name) && !previous_.contains(name)) names.push_back(name);
    }
    names.emplace_back(kStaleListName);
    std::erase_if(names, [&](const std::string& name) {
      return staying.contains(name) || !is_taken(folder_ / name);
    });
    for (const std::string& name : names) remove(name);
    if (!names.empty()) sync_folder(plan_.op, folder_);
  }

  const SavePlan& plan_;
  fs::path drafts_;
  fs::path folder_;
  std::vector<std::string> names_;
  Claim turn_;
  std::optional<FolderIndex> old_index_;
  std::set<std::string> previous_;  // The shards that may be there.
  Permissions permissions_;
};

/// False if the folder has appeared meanwhile, or if the file system cannot rename folders.
bool try_become_folder(const SavePlan& plan, const fs::path& drafts, const fs::path& folder) {
  if (is_taken(folder)) return false;
  if (plan.files.size() > 1) {
    write_synced(plan.op, drafts / kIndexName, plan.path / kIndexName,
                 make_index(plan.tensors, final_names(plan)));
  }
  sync_folder(plan.op, drafts);
  return ::rename(drafts.c_str(), folder.c_str()) == 0;
}

}  // namespace

fs::path draft_path(const fs::path& drafts, std::size_t file) {
  return drafts / std::to_string(file);
}

void commit_folder(const SavePlan& plan, const fs::path& drafts, const fs::path& folder) {
  for (std::size_t k = 0; k < plan.files.size(); ++k) {
    move_file(plan.op, draft_path(drafts, k), drafts / plan.files[k].path.filename());
  }
  if (!try_become_folder(plan, drafts, folder)) {
    const bool is_new = ::mkdir(folder.c_str(), 0777) == 0;
    if (!is_new && errno != EEXIST) fail_system(plan.op, plan.path, "create the folder");
    try {
      Replacement(plan, drafts, folder).run();
    } catch (const IoError&) {
      if (is_new) ::rmdir(folder.c_str());
      throw;
    }
  }
  sync_folder(plan.op, folder.parent_path());
}

void remove_strays(std::string_view op, const fs::path& folder) {
  std::vector<std::string> tagged = names_in(folder);
  std::erase_if(tagged, [](const std::string& name) {
    return !is_numbered_file_name(name) || std::ranges::count(name, '.') != 2;
  });
  if (tagged.empty()) return;
  const Claim turn = take_turn(op, folder);
  const std::optional<FolderIndex> index = read_index_if_any(op, folder / kIndexName);
  if (!index) return;
  const std::set<std::string> listed = index->file_names();
  for (const std::string& name : tagged) {
    if (!listed.contains(name)) ::unlink((folder / name).c_str());
  }
}

}  // namespace stridemesh::detail
