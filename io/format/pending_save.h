#pragma once

#include <span>
#include <string>

#include <stridemesh/io/format/draft_folder.h>
#include <stridemesh/io/format/save_plan.h>

namespace stridemesh::detail {

/// The files of a save while they are drafts that no reader finds. One process makes this object;
/// any may open_draft(), fill and sync them. Without commit(), nothing is left of them.
class PendingSave {
 public:
  /// Creates the drafts, at their full size, and the folders that lead to them. `plan` must outlive
  /// it.
  explicit PendingSave(const SavePlan& plan);

  /// What open_draft() needs to find the drafts.
  const std::filesystem::path& drafts() const { return drafts_.path(); }

  /// Writes the headers, with the checksum of each tensor, and puts the files in place, durably. At
  /// every instant, the path holds the whole of the previous checkpoint or the whole of this one.
  void commit(std::span<const std::uint64_t> checksums);

 private:
  const SavePlan& plan_;
  std::filesystem::path path_;    // The plan's, as of the working folder when the save began.
  std::filesystem::path target_;  // The file or folder to replace. It is absolute.
  DraftFolder drafts_;
};

/// `mode` is one of those that write.
File open_draft(const SavePlan& plan, const std::filesystem::path& drafts, std::size_t file,
                File::Mode mode);

}  // namespace stridemesh::detail
