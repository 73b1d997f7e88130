#pragma once

#include <memory>

#include <mpi.h>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {

/// MPI counts in `int`, so longer messages travel in chunks.
inline constexpr std::size_t kMpiChunkBytes = std::size_t{1} << 30;

/// Moves host memory on a duplicate of `parent`, all of whose ranks call this together.
std::unique_ptr<Communicator> make_mpi_communicator(MPI_Comm parent, Seconds timeout,
                                                    std::size_t chunk_bytes = kMpiChunkBytes);

}  // namespace stridemesh::detail
