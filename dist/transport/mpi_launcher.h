#pragma once

// What the environment tells about the program that started this process. Under a launcher that it
// does not know, MPI starts each process as a job of one rank, and says nothing.

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace stridemesh::detail {

struct Launcher {
  enum class Kind : std::uint8_t { open_mpi, hydra, slurm, pmi, torchrun };

  Kind kind;
  int size;                       ///< How many processes it has started, at least.
  std::optional<int> local_rank;  ///< Among those of this host.
};

/// The innermost one: mpirun and torchrun may themselves run in a step of Slurm's.
std::optional<Launcher> find_launcher();

/// Whether this process has STRIDEMESH_ALONE=1.
bool environment_says_alone();

/// Tells the programs that this process starts that its place in the job is taken. They inherit the
/// launcher's variables, and MPI would abort if they joined in that place again.
void take_place_in_job();
bool place_is_taken();

/// The variables that take_place_in_job() changes.
inline constexpr std::array kPlaceVariables{"STRIDEMESH_JOINED_AS", "PMI_FD"};

/// Removes the variables of an outer job, before this process starts a new one.
void forget_launcher();

}  // namespace stridemesh::detail
