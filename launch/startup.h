#pragma once

// The steps of init().

#include <memory>
#include <optional>
#include <span>
#include <string>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>
#include <stridemesh/launch/init.h>

struct ncclComm;  // NOLINT(readability-identifier-naming): what ncclComm_t points to.

namespace stridemesh::detail {

/// What one rank found on its host.
struct GpuReport {
  int host = 0;
  std::string identity;  ///< Of the GPU that it would take; empty if it has none.
  std::string why_none;
};

struct Setup {
  bool cuda = false;
  bool nccl = false;
  bool ranks_share_a_gpu = false;
  friend bool operator==(const Setup&, const Setup&) = default;
};

/// Decides from every rank's report, so all ranks decide alike. Throws if a choice cannot be met.
Setup choose_setup(DeviceChoice device, CommChoice comm, std::span<const GpuReport> reports,
                   bool all_have_nccl);

struct Startup {
  Context context;
  Setup setup;
};

/// The timeout of the options, or one that lets the ranks agree that it is not valid.
Seconds startup_timeout(const InitOptions& options);

/// Builds a context on `host`, which moves host memory. All its ranks call it together. `gpu` is
/// the one that the program has chosen for this rank. `local_rank` counts the job's processes on
/// this host; without it, only the ranks of `host` are counted.
Startup start_on(std::unique_ptr<Communicator> host, const InitOptions& options,
                 std::optional<int> gpu = std::nullopt,
                 std::optional<int> local_rank = std::nullopt);

/// The launcher's word on this process's rank on its host.
std::optional<int> rank_on_host();

/// The same, with the GPUs and the NCCL communicator that the program has set up.
Context start_on_nccl(std::unique_ptr<Communicator> host, ncclComm* caller_comm,
                      const ContextOptions& options);

/// init_from_mpi() for code without mpi.h. `handle` is the communicator's handle in Fortran.
Context start_on_mpi_handle(int handle, const InitOptions& options);

void refuse_alone_with_mpi(const InitOptions& options);

/// init(), which also tells what it chose.
Startup start(const InitOptions& options, int* argc = nullptr, char*** argv = nullptr);

}  // namespace stridemesh::detail
