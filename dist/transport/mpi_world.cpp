// How a process joins its job. mpi_session.cpp has how it leaves.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/transport/mpi_communicator.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/dist/transport/mpi_session.h>
#include <stridemesh/dist/transport/mpi_world.h>

namespace stridemesh::detail {
namespace {

#ifdef OPEN_MPI
constexpr bool kIsOpenMpi = true;
#else
constexpr bool kIsOpenMpi = false;
#endif

/// MPI's own work at the start can take this long, even if every rank is there.
constexpr Seconds kTimeToStart{5};

/// MPI_Init waits for every rank, with no limit and no way to interrupt it. So it runs on a thread
/// that can be left behind. That thread stays, since it alone may call MPI_Finalize.
class MainThread {
 public:
  MainThread(const int* argc, char** const* argv) {
    if (argc != nullptr && argv != nullptr) argv_ = *argv, argc_ = *argc;
    thread_ = std::thread([this] {
      int provided = 0;
      const bool has_arguments = argv_ != nullptr;
      started_.set_value(MPI_Init_thread(has_arguments ? &argc_ : nullptr,
                                         has_arguments ? &argv_ : nullptr, MPI_THREAD_MULTIPLE,
                                         &provided));
      finalizes_.get_future().wait();
      MPI_Finalize();
    });
  }

  void wait_for_start(Seconds timeout) const {
    const auto deadline = deadline_after(timeout);
    while (code_.wait_for(kWaitSlice) != std::future_status::ready) {
      poll_interrupt();
      if (std::chrono::steady_clock::now() < deadline) continue;
      fail<CommError>("init", "timed out after ", Scalar(timeout.count()),
                      " s of waiting for MPI to start, which it does once every process of the job "
                      "has called init; STRIDEMESH_TIMEOUT sets the limit");
    }
    check_mpi("init", code_.get());
  }

  void pass_arguments_back(int* argc, char*** argv) const {
    if (argv_ != nullptr) *argv = argv_, *argc = argc_;
  }

  void finalize() {
    finalizes_.set_value();
    thread_.join();
  }

 private:
  int argc_ = 0;
  char** argv_ = nullptr;
  std::promise<int> started_;
  std::shared_future<int> code_ = started_.get_future();
  std::promise<void> finalizes_;
  std::thread thread_;
};

/// Set once we have begun to start MPI. Never destroyed, as its thread may never end.
std::atomic<MainThread*> main_thread = nullptr;

void leave_job(int status, void* /*unused*/) {
  if (!mpi_is_running()) return;  // A forked child inherits this handler, but is no rank.
  if (wait_until_all_leave(status)) return main_thread.load()->finalize();
  // MPICH's launcher would kill the others and report their status, or even success.
  if (!kIsOpenMpi) abort_job(status != 0 ? status : 1);
}

std::string mpi_name() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  std::string name = version.data();
  name = name.substr(0, name.find_first_of(",\n"));
  std::erase(name, ':');
  std::replace(name.begin(), name.end(), '\t', ' ');
  return name;
}

[[noreturn]] void refuse_launcher(const Launcher& launcher) {
  constexpr std::array kNames{"Open MPI's mpirun", "MPICH's mpiexec", "srun", "a PMI launcher",
                              "torchrun or its like"};
  std::string remedy = concat(
      "start it with the mpiexec of that very MPI and version (Debian's is mpiexec.",
      kIsOpenMpi ? "openmpi" : "mpich", "), or with the `stridemesh launch` of the same build");
  if (launcher.kind == Launcher::Kind::slurm) {
    remedy = concat("use `srun --mpi=", kIsOpenMpi ? "pmix" : "pmi2", "`, or ", remedy);
  } else if (launcher.kind == Launcher::Kind::torchrun) {
    remedy =
        concat("in Python use stridemesh.torch.context(), which joins PyTorch's job, or ", remedy);
  }
  fail<CommError>("init", kNames.at(static_cast<std::size_t>(launcher.kind)), " started ",
                  launcher.size, " processes, which cannot find each other through this program's ",
                  "MPI (", mpi_name(), "); ", remedy,
                  ". For each process to be one rank alone, set STRIDEMESH_ALONE=1");
}

/// Whether MPI_Init is bound to find no peers. Under srun, Open MPI would end the process.
bool cannot_reach_peers(const Launcher& launcher) {
  if (launcher.kind == Launcher::Kind::torchrun) return true;
  return kIsOpenMpi && std::getenv("SLURM_STEP_NUM_TASKS") != nullptr &&
         std::getenv("PMIX_RANK") == nullptr;
}

void start_mpi(Seconds timeout, int* argc, char*** argv) {
  main_thread = new MainThread(argc, argv);
  main_thread.load()->wait_for_start(std::max(timeout, kTimeToStart));
  main_thread.load()->pass_arguments_back(argc, argv);
  on_exit(leave_job, nullptr);
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_SERIALIZED) {
    fail<CommError>("init", "this MPI does not support threads; call MPI_Init before init");
  }
  open_notices(timeout);
}

}  // namespace

bool stays_alone() {
  if (environment_says_alone() || is_fork_of_a_rank()) return true;
  return main_thread == nullptr && !mpi_was_started() && place_is_taken();
}

bool in_mpi_job() {
  if (stays_alone()) return false;
  if (main_thread != nullptr || mpi_was_started()) return true;
  const std::optional<Launcher> launcher = find_launcher();
  if (!launcher) return false;
  if (launcher->size > 1) return true;
  // A job of one needs MPI only to satisfy a launcher that expects it.
  return !cannot_reach_peers(*launcher) &&
         (std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_RANK") != nullptr);
}

void check_job_is_complete() {
  const std::optional<Launcher> launcher = find_launcher();
  int size = 0;
  check_mpi("init", MPI_Comm_size(MPI_COMM_WORLD, &size));
  if (launcher && launcher->size > 1 && size == 1 && !environment_says_alone()) {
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
    start_has_failed = true;
    start_mpi(timeout, argc, argv);
    start_has_failed = false;
  }
  if (!mpi_is_running()) fail<CommError>("init", "MPI has been finalized and cannot start again");
  check_job_is_complete();
  int rank = 0;
  check_mpi("init", MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  return rank;
}

std::unique_ptr<Communicator> make_mpi_world_communicator(Seconds timeout) {
  join_mpi_job(timeout);
  return make_mpi_communicator(MPI_COMM_WORLD, timeout);
}

}  // namespace stridemesh::detail
