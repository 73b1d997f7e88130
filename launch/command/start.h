#pragma once

// How `run` and `verify` come by their ranks.

#include <optional>
#include <string>
#include <string_view>

#include <stridemesh/launch/init.h>

namespace stridemesh::command {

struct StartOptions {
  std::optional<int> ranks;
  DeviceChoice device = DeviceChoice::automatic;
  CommChoice comm = CommChoice::automatic;

  /// Whether this process must start the ranks, and is not one of them.
  bool needs_launch() const;
};

/// Joins the job that this process was started in, or is one rank alone.
Context join_job(std::string_view command, const StartOptions& options);

/// "4 ranks on cpu, over mpi".
std::string describe_job(const Context& context);

}  // namespace stridemesh::command
