#pragma once

/// @file
/// For programs that use MPI themselves. It needs mpi.h, so `<stridemesh/stridemesh.h>` leaves it
/// out.

#include <mpi.h>

#include <stridemesh/launch/init.h>

struct ncclComm;  // NOLINT(readability-identifier-naming): what ncclComm_t points to.

namespace stridemesh {

/// A context over the ranks of `comm`, which all call it together. It works on a duplicate, so the
/// program's messages and error handlers are left alone, and `comm` may be freed afterwards. The
/// context and its tensors may be destroyed after MPI_Finalize.
Context init_from_mpi(MPI_Comm comm, const InitOptions& options = {});

/// A context on the GPUs of the program's `ncclComm_t`, which must be idle during the call. `comm`
/// has the same ranks in the same order, and carries host data. The context works on copies of
/// both, so after a failure it aborts only its own.
Context init_from_nccl(ncclComm* nccl, MPI_Comm comm, const ContextOptions& options = {});

}  // namespace stridemesh
