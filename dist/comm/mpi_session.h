#pragma once

// Note [Leaving an MPI job]
// MPI_Finalize waits for every rank, so a rank that leaves while a peer still waits for it would
// hang the job. Where we started MPI, two rules prevent that:
//
// - A rank whose wait drags on asks those peers, once, to tell it when they leave. A leaving rank
//   answers such requests until all ranks are leaving, and only then finalizes. So a rank may
//   finish hours before the others, and yet a wait for it fails within seconds.
// - A rank with a failed communicator exits without finalizing, upon which mpirun ends the job.

#include <string_view>

#include <mpi.h>

namespace stridemesh::detail {

/// Started and not yet finalized.
bool mpi_is_running();

/// Throws CommError with MPI's own text unless `code` is MPI_SUCCESS.
void check_mpi(std::string_view op, int code);

/// Whether this rank of MPI_COMM_WORLD is known to be exiting. The first call only asks. Always
/// false where the host program started MPI.
bool has_left_job(int world_rank);

/// Messages may be left unmatched, so MPI must not be finalized.
void mark_job_failed();

}  // namespace stridemesh::detail
