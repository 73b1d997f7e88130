#pragma once

#include <chrono>
#include <memory>

#include <stridemesh/dist/comm/communicator.h>

namespace stridemesh::detail {

/// Whether this build has NCCL.
bool has_nccl();

/// Carries buffers on `device` over NCCL. `host` starts NCCL and carries every CPU exchange. All
/// ranks call it together. With `ranks_share_a_gpu`, each process poses as a host of its own,
/// which is the only way that NCCL accepts them; that is slow, and meant for tests.
std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> host,
                                                     Device device,
                                                     std::chrono::duration<double> timeout,
                                                     bool ranks_share_a_gpu);

}  // namespace stridemesh::detail
