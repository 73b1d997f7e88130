#pragma once

// The way into MPI for code that does not include mpi.h.

#include <memory>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

/// Whether this process was forked while MPI ran. It has a copy of MPI's state, which it must not
/// touch: that shares memory and sockets with the parent.
bool is_fork_of_a_rank();

/// Whether this process must keep out of MPI: it is told to, or it is the child of a rank.
bool stays_alone();

/// Whether this process is one of a job, which it must join or else fail: a launcher started it, or
/// the program has started MPI itself.
bool in_mpi_job();

/// Starts MPI unless it is running, and returns this process's rank in the job. What it starts, it
/// finalizes at exit. Throws CommError if MPI does not find the processes that the launcher
/// started.
int join_mpi_job(Seconds timeout, int* argc = nullptr, char*** argv = nullptr);

/// Throws CommError if MPI, which is running, has left this process alone under a launcher.
void check_job_is_complete();

/// A communicator over the whole job, for host memory. All ranks call it together.
std::unique_ptr<Communicator> make_mpi_world_communicator(Seconds timeout);

}  // namespace stridemesh::detail
