#pragma once

// The way into MPI for code that does not include mpi.h.

#include <memory>

#include <stridemesh/dist/comm/communicator.h>
#include <stridemesh/dist/comm/deadline.h>

namespace stridemesh::detail {

/// Whether an MPI launcher started this process, or the program has started MPI itself.
bool in_mpi_job();

/// Starts MPI unless it is running, and returns this process's rank in the job. What it starts, it
/// finalizes at exit.
int join_mpi_job(int* argc = nullptr, char*** argv = nullptr);

/// A communicator over the whole job, for host memory. All ranks call it together.
std::unique_ptr<Communicator> make_mpi_world_communicator(Seconds timeout);

}  // namespace stridemesh::detail
