#pragma once

// Note [Leaving an MPI job]
// MPI_Finalize waits for every rank, so a rank that leaves while a peer still waits for it would
// hang the job. Where a context has spanned the whole job, or we started MPI, these rules prevent
// it:
//
// - A rank whose wait drags on asks those peers, once, to tell it when they leave. A leaving rank
//   answers such requests until all ranks are leaving, and only then finalizes. So a rank may
//   finish hours before the others, and yet a wait for it fails within seconds.
// - Where we started MPI, a rank with an aborted communicator exits without finalizing, upon which
//   mpirun ends the job. So does one with an exit status other than 0 that the others do not soon
//   follow.

#include <optional>
#include <string>
#include <string_view>

#include <mpi.h>

namespace stridemesh::detail {

/// Started and not yet finalized.
bool mpi_is_running();

/// Throws CommError with MPI's own text unless `code` is MPI_SUCCESS.
void check_mpi(std::string_view op, int code);

/// Lets exit_status_of() work where the program started MPI. All ranks of the job call it together.
void watch_departures();

/// The status of this rank of MPI_COMM_WORLD, if it is known to be leaving. The first call only
/// asks.
std::optional<int> exit_status_of(int world_rank);

/// Sends a few bytes that may never be received. They are kept until the process ends.
void send_and_forget(MPI_Comm comm, int peer, int tag, std::string bytes);

/// Messages may be left unmatched, so MPI must not be finalized.
void mark_job_failed();

}  // namespace stridemesh::detail
