#pragma once

#include <cstdint>

#include <stridemesh/dist/context.h>

namespace stridemesh {

/// `automatic` is cuda if every rank has a GPU. `custom` is the device of register_backend().
enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda, custom };

/// `automatic` is nccl if the build has it and every rank has a GPU to itself. Asked for by name,
/// nccl also runs where ranks share a GPU, in a slow way that is meant for tests.
enum class CommChoice : std::uint8_t { automatic, mpi, nccl };

/// Every rank must give the same options.
struct InitOptions {
  DeviceChoice device = DeviceChoice::automatic;
  CommChoice comm = CommChoice::automatic;
  ContextOptions context = {};
};

/// Joins the MPI job that this process was started in, or is one rank alone. All ranks call it
/// together, and all throw if one cannot start. The ranks of a host take its GPUs in turn.
///
/// It starts MPI unless the program has, and finalizes at exit only what it started. Each call
/// gives a context of its own. To use part of a job, see <stridemesh/launch/mpi_init.h>.
Context init(const InitOptions& options = {});

/// The same; MPI gets to see the arguments.
Context init(int& argc, char**& argv, const InitOptions& options = {});

}  // namespace stridemesh
