#pragma once

// Note [Reports]
//
// A save in the background cannot use the communicator, which is the program's. So each rank leaves
// a report beside the drafts once its bytes are on the disk, with its terms of the checksums. Rank
// 0 commits when it has them all, whether or not anybody calls wait().

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include <stridemesh/io/format/save_plan.h>

namespace stridemesh::detail {

void leave_report(const SavePlan& plan, const std::filesystem::path& drafts, int rank,
                  std::span<const std::uint64_t> checksums);
/// As far as the disk allows. It spares rank 0 the wait.
void leave_failure_notice(const std::filesystem::path& drafts);

/// Waits for the reports of all other ranks, adds them to `checksums` and removes them. It throws
/// if a rank has failed, if none comes within `timeout` of the last, or once `is_cancelled`.
void collect_reports(const SavePlan& plan, const std::filesystem::path& drafts, int ranks,
                     std::chrono::duration<double> timeout,
                     const std::function<bool()>& is_cancelled,
                     std::vector<std::uint64_t>& checksums);

}  // namespace stridemesh::detail
