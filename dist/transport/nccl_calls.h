#pragma once

// The calls that make NCCL's non-blocking communicators answer, and that end them.

#include <chrono>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include <nccl.h>

namespace stridemesh::detail {

inline bool is_nccl_error(ncclResult_t result) {
  return result != ncclSuccess && result != ncclInProgress;
}

std::string describe_nccl_error(ncclResult_t result);

/// ncclInProgress until the last call has taken effect.
ncclResult_t nccl_state(ncclComm_t comm);

/// Starts a thread of the library on the device `index`. While the program captures a graph, CUDA
/// forbids many calls to every thread, unless that thread has opted out.
std::thread start_gpu_thread(int index, std::function<void()> body);

/// Ends their kernels, and frees them.
void abort_nccl(int index, const std::vector<ncclComm_t>& comms);

/// Frees idle communicators, and returns at once. NCCL waits there for the other ranks of the host,
/// which may keep their context for much longer, so a thread does it.
void retire_nccl(int index, std::vector<ncclComm_t> comms, std::chrono::duration<double> timeout);

}  // namespace stridemesh::detail
