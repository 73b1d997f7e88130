#include <cstdlib>
#include <iostream>
#include <set>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/launch/startup.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/start.h>

namespace stridemesh::command {

bool StartOptions::needs_launch() const {
  if (!ranks) return false;
  // A container may set RANK and WORLD_SIZE for PyTorch's sake, with no torchrun around us.
  const std::optional<detail::Launcher> launcher = detail::find_launcher();
  const bool only_has_variables = launcher && launcher->kind == detail::Launcher::Kind::torchrun &&
                                  std::getenv("TORCHELASTIC_RUN_ID") == nullptr;
  return only_has_variables || !detail::in_mpi_job();
}

bool StartOptions::falls_back_to_threads() const {
  return needs_launch() && device != DeviceChoice::cuda && comm == CommChoice::automatic &&
         !has_mpirun();
}

Context join_job(std::string_view command, const StartOptions& options) {
  const detail::Startup startup = detail::start(
      {.device = options.device, .comm = options.comm, .device_index = options.device_index});
  const Context& context = startup.context;
  if (options.ranks && *options.ranks != context.world_size()) {
    detail::fail<ValueError>(command, "-n is ", *options.ranks,
                             ", but the job that it was started in has ", context.world_size(),
                             " ranks");
  }
  if (startup.setup.nccl && startup.setup.ranks_share_a_gpu && context.rank() == 0) {
    std::cerr
        << "stridemesh: ranks share a GPU, so each poses to NCCL as a host of its own. NVIDIA "
           "does not support this, and the times mean nothing.\n";
  }
  return context;
}

int count_hosts(const Context& context) {
  const std::vector<int>& hosts = context.state().comm().hosts();
  return static_cast<int>(std::set(hosts.begin(), hosts.end()).size());
}

std::string describe_job(const Context& context) {
  const int hosts = count_hosts(context);
  return detail::concat(context.world_size(), context.world_size() == 1 ? " rank" : " ranks",
                        " on ", context.device().type, ", over ", context.comm_name(),
                        hosts > 1 ? detail::concat(", across ", hosts, " hosts") : "");
}

}  // namespace stridemesh::command
