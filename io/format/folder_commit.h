#pragma once

// The last step of a save to a Hugging Face folder: its drafts become the checkpoint.

#include <stridemesh/io/format/save_plan.h>

namespace stridemesh::detail {

/// The draft of file `file` of a plan. Its name is one that no reader looks for.
std::filesystem::path draft_path(const std::filesystem::path& drafts, std::size_t file);

/// Makes the files in `drafts` the checkpoint in `folder`, durably, and removes the previous one. A
/// new folder appears complete.
void commit_folder(const SavePlan& plan, const std::filesystem::path& drafts,
                   const std::filesystem::path& folder);

/// Frees the room of the files that a killed commit_folder() left and that the index does not list.
void remove_strays(std::string_view op, const std::filesystem::path& folder);

}  // namespace stridemesh::detail
