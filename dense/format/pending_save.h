#pragma once

#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dense/format/draft_folder.h>
#include <stridemesh/dense/format/save_plan.h>

namespace stridemesh::detail {

/// The files of a save while they are drafts that no reader finds. One process makes this object;
/// any may open_draft(), fill and sync them. Without commit(), nothing is left of them.
class PendingSave {
 public:
  /// Creates the drafts, at their full size and with their headers. `plan` must outlive it.
  explicit PendingSave(const SavePlan& plan);

  /// What open_draft() needs to find the drafts.
  const std::string& draft_prefix() const { return prefix_; }

  /// Puts the files in place, durably. At every instant, the path holds the whole of the previous
  /// checkpoint or the whole of this one.
  void commit();

 private:
  /// Makes a folder if there is none, and takes it away again if it stays empty.
  class NewFolder {
   public:
    NewFolder(std::string_view op, std::filesystem::path path);
    NewFolder(const NewFolder&) = delete;
    NewFolder& operator=(const NewFolder&) = delete;
    ~NewFolder();

   private:
    std::filesystem::path path_;
    bool is_new_;
  };

  File create(const std::string& draft, const std::filesystem::path& target,
              std::string_view text) const;
  void move(const std::string& draft, const std::filesystem::path& target) const;
  void publish_index(const std::vector<std::string>& names) const;
  std::vector<std::string> commit_numbered_files() const;
  void remove_previous(const std::vector<std::string>& kept) const;

  const SavePlan& plan_;
  std::filesystem::path folder_;  // Holds the final files.
  std::vector<std::string> names_;
  std::string tag_;  // Random digits.
  std::string prefix_;
  std::optional<NewFolder> new_folder_;
  std::optional<DraftFolder> drafts_;
};

File open_draft(const SavePlan& plan, const std::string& draft_prefix, std::size_t file);

}  // namespace stridemesh::detail
