#pragma once

// Judges what the ranks of `run` have found.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/layout/dist_attr.h>
#include <stridemesh/tools/command/reference.h>

namespace stridemesh::command {

/// What one rank has found. It travels as bytes. A checksum is 0 where the rank holds nothing.
struct RankReport {
  std::array<std::int64_t, kMaxDims> strides{};  ///< Of its shard of the view.
  bool contiguized = false;
  std::uint64_t view_checksum = 0;
  std::uint64_t result_checksum = 0;    ///< Of its shard after the reshard.
  std::uint64_t gathered_checksum = 0;  ///< Of what it has gathered.
  std::int64_t bytes_sent = 0;
  double seconds = 0;
};

struct RunOutcome {
  Placements placements;  ///< Of the tensor that the view was taken of.
  DistAttr view;
  DistAttr result;
  DenseTensor gathered;  ///< The gathered result: one block on the host.
  std::vector<RankReport> ranks;
};

/// The first thing that is wrong with each, or "".
struct Verdict {
  std::string checksums;
  std::string values;

  bool verified() const { return checksums.empty() && values.empty(); }
};

Verdict judge(const RunOutcome& outcome, const Reference& expected);

}  // namespace stridemesh::command
