#pragma once

// Note [Linking or loading MPI]
// Open MPI and MPICH differ in their types and constants, so code that includes mpi.h works with
// one of them only. All of that code lies behind MpiLibrary. The CMake package holds it once and
// links its MPI (mpi_linked.cpp). The wheel holds it as one module for each ABI, and loads an MPI
// and the matching module when they are first needed (mpi_loader.cpp).

#include <memory>
#include <optional>
#include <string>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

struct MpiLibrary {
  bool is_open_mpi;
  /// With its version.
  std::string (*name)();
  /// Starts MPI, which is then finalized at exit.
  void (*start)(Seconds timeout, int* argc, char*** argv);
  bool (*is_running)();
  int (*world_rank)();
  int (*world_size)();
  /// Over the communicator with this Fortran handle, or else over the whole job.
  std::unique_ptr<Communicator> (*make_communicator)(std::optional<int> handle, Seconds timeout);
};

/// Whether anyone in this process has called MPI_Init. It loads nothing.
bool mpi_was_started();

/// Throws CommError, with what to install, if there is no MPI.
const MpiLibrary& mpi_library();

/// The one function that a module exports.
extern "C" __attribute__((visibility("default"))) const MpiLibrary* stridemesh_mpi_library();

}  // namespace stridemesh::detail
