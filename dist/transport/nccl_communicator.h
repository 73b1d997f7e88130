#pragma once

#include <chrono>
#include <memory>

#include <stridemesh/dist/transport/communicator.h>

struct ncclComm;  // NOLINT(readability-identifier-naming): what ncclComm_t points to.

namespace stridemesh::detail {

/// NCCL takes GPU memory for each communicator. A rank has so many at most, beside the world's.
inline constexpr int kMostNcclSubgroups = 16;

/// Whether this build has NCCL and can load it, which this then does.
bool has_nccl();

/// Carries buffers on `device` over NCCL. `host` starts NCCL and carries every CPU exchange. All
/// ranks call it together. With `ranks_share_a_gpu`, each process poses as a host of its own,
/// which is the only way that NCCL accepts them; that is slow, and meant for tests.
std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> host,
                                                     Device device,
                                                     std::chrono::duration<double> timeout,
                                                     bool ranks_share_a_gpu);

struct NcclLink {
  std::unique_ptr<Communicator> communicator;
  Device device;
};

/// The same on a copy of the program's own communicator, and on its device.
NcclLink borrow_nccl(std::unique_ptr<Communicator> host, ncclComm* caller_comm,
                     std::chrono::duration<double> timeout);

}  // namespace stridemesh::detail
