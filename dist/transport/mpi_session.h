#pragma once

// Note [Leaving an MPI job]
// MPI_Finalize waits for every rank, so a rank that leaves while a peer still waits for it would
// hang the job. Where a context has spanned the whole job, or we started MPI, these rules prevent
// it:
//
// - A rank that has waited long asks those peers, once, to tell it when they leave. A leaving rank
//   answers such requests until all ranks are leaving, and only then finalizes. So a rank may
//   finish hours before the others, and yet a wait for it fails within seconds.
// - Where we started MPI, a rank with an aborted communicator exits without finalizing, which ends
//   the job. So does one with an exit status other than 0 that the others do not soon
//   follow.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <mpi.h>

#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

/// Started by this process, and not yet finalized.
bool mpi_is_running();

/// Throws CommError with MPI's own text unless `code` is MPI_SUCCESS.
void check_mpi(std::string_view op, int code);

/// MPI_Comm_dup with a timeout. The duplicate returns its errors.
MPI_Comm duplicate(MPI_Comm parent, Seconds timeout);

/// The rank in MPI_COMM_WORLD of each rank of `comm`.
std::vector<int> world_ranks_of(MPI_Comm comm);

// Each of these two lets exit_status_of() work. All ranks of the job call it together.
/// Where we started MPI.
void open_notices(Seconds timeout);
/// Where the program may have: its MPI_Finalize then first waits until all leave.
void watch_departures(Seconds timeout);

/// Answers those who ask. Returns whether all ranks came to leave, so that MPI can be finalized.
bool wait_until_all_leave(int exit_status);

/// Ends all ranks, and makes the launcher exit with `status`.
void abort_job(int status);

/// The status of this rank of MPI_COMM_WORLD, if it is known to be leaving. The first call only
/// asks.
std::optional<int> exit_status_of(int world_rank);

/// Sends a few bytes that may never be received. They are kept until the process ends.
void send_and_forget(MPI_Comm comm, int peer, int tag, std::string bytes);

/// Messages may be left unmatched, so MPI must not be finalized.
void mark_job_failed();

/// Takes that back. Only for a caller who knows that every rank has left all its waits.
void forgive_failures();

}  // namespace stridemesh::detail
