#pragma once

/// @file
/// For tests that use MPI themselves. It needs mpi.h, so `<stridemesh/testing/testing.h>` leaves it
/// out.

#include <mpi.h>

namespace stridemesh::test {

/// In a body of on_ranks(), the ranks that run it, in the order of its context. Elsewhere it is
/// MPI_COMM_WORLD, and on threads MPI_COMM_NULL. The kit frees it.
MPI_Comm mpi_comm();

}  // namespace stridemesh::test
