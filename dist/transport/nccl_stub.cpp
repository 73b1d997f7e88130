// Stands in for the NCCL communicator in a build without NCCL.

#include <utility>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/nccl_communicator.h>

namespace stridemesh::detail {

bool has_nccl() { return false; }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it.
std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> /*host*/,
                                                     Device /*device*/,
                                                     std::chrono::duration<double> /*timeout*/,
                                                     bool /*ranks_share_a_gpu*/) {
  fail<DeviceError>("init",
                    "this build has no NCCL; install it and configure again, or use the mpi "
                    "communicator");
}

NcclLink borrow_nccl(std::unique_ptr<Communicator> host, ncclComm* /*caller_comm*/,
                     std::chrono::duration<double> timeout) {
  return {make_nccl_communicator(std::move(host), {}, timeout, false), {}};
}

}  // namespace stridemesh::detail
