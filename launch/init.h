#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/transport/transport.h>

namespace stridemesh {

/// Where a job keeps its shards. `automatic` is cuda if every rank has a GPU. `custom` is the
/// device of register_backend().
enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda, custom };

/// How a job moves data. `automatic` is nccl if the build has it and every rank has a GPU to
/// itself. Asked for by name, nccl also runs where ranks share a GPU, in a slow way that is meant
/// for tests.
enum class CommChoice : std::uint8_t { automatic, mpi, nccl };

/// The options of init(). Every rank must give the same, except for `device_index`.
struct InitOptions {
  /// The type of `device`, the `comm` library, and the limits and checks of the `context`.
  DeviceChoice device = DeviceChoice::automatic;
  CommChoice comm = CommChoice::automatic;
  ContextOptions context = {};
  /// Which GPU, or custom device, this rank takes. By default its rank on the host picks one.
  std::optional<int> device_index = {};
  /// Makes init() one rank alone, whatever started the process. So does STRIDEMESH_ALONE=1.
  bool alone = false;
};

/// Joins the MPI job that this process was started in. With no launcher, and in the child process
/// of a rank, it is one rank alone. It starts MPI unless the program has, and finalizes at exit
/// only what it started. To use part of a job, see init_from_mpi().
/// @return A new context for each call.
/// @communicates All ranks call it together, and all throw if one cannot start.
/// @throws CommError if the launcher is not one that its MPI knows.
/// @throws DeviceError if the options ask for a GPU that a rank lacks.
/// @throws ValueError if the ranks' options differ.
Context init(const InitOptions& options = {});

/// The same; MPI gets to see the arguments.
Context init(int& argc, char**& argv, const InitOptions& options = {});

/// A context on the program's own transport, which takes the place of MPI in `options`. All its
/// ranks call it together. The context destroys the transport once its last handle and tensor are
/// gone.
Context init_from_transport(std::unique_ptr<Transport> transport, const InitOptions& options = {});

}  // namespace stridemesh
