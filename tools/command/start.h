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
  std::optional<int> device_index = {};

  /// Whether this process must start the ranks, and is not one of them.
  bool needs_launch() const;
  /// Whether those ranks are threads: there is no MPI, and the options ask for nothing that needs
  /// it.
  bool falls_back_to_threads() const;
};

/// Joins the job that this process was started in, or is one rank alone.
Context join_job(std::string_view command, const StartOptions& options);

int count_hosts(const Context& context);

/// "4 ranks on cpu, over mpi", and how many hosts if there are several.
std::string describe_job(const Context& context);

}  // namespace stridemesh::command
