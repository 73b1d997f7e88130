// Whether a process is in an MPI job, and how it joins that.

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include <pthread.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/dist/transport/mpi_library.h>
#include <stridemesh/dist/transport/mpi_world.h>

namespace stridemesh::detail {
namespace {

/// We have begun to start MPI, which may never have finished.
std::atomic<bool> mpi_start_has_begun = false;

thread_local bool mpi_ran_before_fork = false;
bool forked_while_mpi_ran = false;
// From the start, since the program may start MPI and fork before it first calls the library. The
// parent asks, as the child may not use the dynamic loader.
[[maybe_unused]] const int kMpiForkHandlers =
    pthread_atfork([] { mpi_ran_before_fork = mpi_was_started(); }, nullptr,
                   [] { forked_while_mpi_ran = mpi_ran_before_fork; });

[[noreturn]] void refuse_launcher(const Launcher& launcher) {
  constexpr std::string_view kAlone =
      ". For each process to be one rank alone, set STRIDEMESH_ALONE=1";
  if (launcher.kind == Launcher::Kind::torchrun) {
    fail<CommError>("init", "torchrun or its like started ", launcher.size,
                    " processes, which cannot find each other through MPI; in Python use "
                    "stridemesh.torch.context(), which joins PyTorch's job, or start the program "
                    "with `stridemesh launch`",
                    kAlone);
  }
  constexpr std::array kNames{"Open MPI's mpirun", "MPICH's mpiexec", "srun", "a PMI launcher"};
  const MpiLibrary& mpi = mpi_library();
  std::string remedy =
      concat("start it with the mpiexec of that very MPI and version (Debian's is mpiexec.",
             mpi.is_open_mpi ? "openmpi" : "mpich",
             "), or with the `stridemesh launch` of the same build");
  if (launcher.kind == Launcher::Kind::slurm) {
    remedy = concat("use `srun --mpi=", mpi.is_open_mpi ? "pmix" : "pmi2", "`, or ", remedy);
  }
  fail<CommError>("init", kNames.at(static_cast<std::size_t>(launcher.kind)), " started ",
                  launcher.size, " processes, which cannot find each other through this program's ",
                  "MPI (", mpi.name(), "); ", remedy, kAlone);
}

/// Whether MPI_Init is bound to find no peers. Under srun, Open MPI would end the process.
bool cannot_reach_peers(const Launcher& launcher) {
  if (launcher.kind == Launcher::Kind::torchrun) return true;
  return mpi_library().is_open_mpi && std::getenv("SLURM_STEP_NUM_TASKS") != nullptr &&
         std::getenv("PMIX_RANK") == nullptr;
}

/// A job of one needs MPI only to satisfy a launcher that expects it.
bool should_join_alone(const Launcher& launcher) {
  if (std::getenv("PMIX_RANK") == nullptr && std::getenv("PMI_RANK") == nullptr) return false;
  try {
    return !cannot_reach_peers(launcher);
  } catch (const CommError&) {
    return false;  // There is no MPI to load.
  }
}

}  // namespace

bool is_fork_of_a_rank() { return forked_while_mpi_ran; }

bool stays_alone() {
  if (environment_says_alone() || is_fork_of_a_rank()) return true;
  return !mpi_start_has_begun && !mpi_was_started() && place_is_taken();
}

bool in_mpi_job() {
  if (stays_alone()) return false;
  if (mpi_start_has_begun || mpi_was_started()) return true;
  const std::optional<Launcher> launcher = find_launcher();
  return launcher && (launcher->size > 1 || should_join_alone(*launcher));
}

void check_job_is_complete() {
  const std::optional<Launcher> launcher = find_launcher();
  if (launcher && launcher->size > 1 && mpi_library().world_size() == 1 &&
      !environment_says_alone()) {
    refuse_launcher(*launcher);
  }
}

int join_mpi_job(Seconds timeout, int* argc, char*** argv) {
  if (stays_alone()) {
    fail<ValueError>("init", "this process cannot start MPI: it is the child of a rank, or it has ",
                     "STRIDEMESH_ALONE=1");
  }
  static std::mutex mutex;
  static bool start_has_failed = false;
  const std::lock_guard lock(mutex);
  if (start_has_failed) fail<CommError>("init", "MPI has failed to start, and cannot start again");
  if (!mpi_was_started()) {
    const std::optional<Launcher> launcher = find_launcher();
    if (launcher && launcher->size > 1 && cannot_reach_peers(*launcher)) refuse_launcher(*launcher);
    const MpiLibrary& mpi = mpi_library();
    start_has_failed = true;
    mpi_start_has_begun = true;
    mpi.start(timeout, argc, argv);
    start_has_failed = false;
  }
  if (!mpi_library().is_running()) {
    fail<CommError>("init", "MPI has been finalized and cannot start again");
  }
  check_job_is_complete();
  return mpi_library().world_rank();
}

std::unique_ptr<Communicator> make_mpi_world_communicator(Seconds timeout) {
  join_mpi_job(timeout);
  return mpi_library().make_communicator(std::nullopt, timeout);
}

}  // namespace stridemesh::detail
