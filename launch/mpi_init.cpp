#include <stridemesh/dist/transport/mpi_communicator.h>
#include <stridemesh/launch/mpi_init.h>
#include <stridemesh/launch/startup.h>

namespace stridemesh {

Context init_from_mpi(MPI_Comm comm, const InitOptions& options) {
  detail::refuse_alone_with_mpi(options);
  auto host = detail::make_mpi_communicator(comm, detail::startup_timeout(options));
  return detail::start_on(std::move(host), options, options.device_index, detail::rank_on_host())
      .context;
}

Context init_from_nccl(ncclComm* nccl, MPI_Comm comm, const ContextOptions& options) {
  auto host = detail::make_mpi_communicator(comm, detail::startup_timeout({.context = options}));
  return detail::start_on_nccl(std::move(host), nccl, options);
}

}  // namespace stridemesh
