#pragma once

// For programs that use MPI themselves. <stridemesh/stridemesh.h> leaves it out, as it needs mpi.h.

#include <mpi.h>

#include <stridemesh/launch/init.h>

namespace stridemesh {

/// A context over the ranks of `comm`, which all call it together. It works on a duplicate, so the
/// program's messages and error handlers are left alone, and `comm` may be freed afterwards. The
/// context and its tensors may be destroyed after MPI_Finalize.
Context init_from_mpi(MPI_Comm comm, const InitOptions& options = {});

}  // namespace stridemesh
