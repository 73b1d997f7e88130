#pragma once

#include <optional>
#include <vector>

#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/format/save_plan.h>

namespace stridemesh::detail {

/// Writes one process's share of a save into the drafts. Every save comes down to it.
class DraftWriter {
 public:
  /// It opens the first draft. `plan` must outlive it.
  DraftWriter(const SavePlan& plan, std::filesystem::path drafts, File::Mode mode,
              std::int64_t block_bytes = kLargestBlockBytes, ProgressMeter meter = {});

  /// `values` are that part of the plan's tensor, and are cast to its dtype. Files come in order.
  void write(std::size_t tensor, const TensorPart& part, const DenseTensor& values);

  /// Returns once all is on the disk, with what this process adds to each tensor's checksum.
  std::vector<std::uint64_t> finish();

 private:
  void start_writeback();

  const SavePlan& plan_;
  std::filesystem::path drafts_;
  File::Mode mode_;
  std::int64_t block_bytes_;
  ProgressMeter meter_;
  HostBlock host_;
  std::size_t number_ = 0;  // Of the open file.
  File file_;
  Range dirty_;  // It covers what was written since the disk was last started.
  std::int64_t dirty_bytes_ = 0;
  std::vector<std::uint64_t> checksums_;
};

}  // namespace stridemesh::detail
