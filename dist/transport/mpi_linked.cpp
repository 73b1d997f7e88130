// See Note [Linking or loading MPI] in mpi_library.h.

#include <mpi.h>

#include <stridemesh/dist/transport/mpi_library.h>

namespace stridemesh::detail {

bool mpi_was_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

const MpiLibrary& mpi_library() { return *stridemesh_mpi_library(); }

}  // namespace stridemesh::detail
