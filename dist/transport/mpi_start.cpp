// How MPI starts. mpi_session.cpp has how a process leaves its job.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/transport/mpi_communicator.h>
#include <stridemesh/dist/transport/mpi_library.h>
#include <stridemesh/dist/transport/mpi_session.h>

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

int mpi_world_rank() {
  int rank = 0;
  check_mpi("init", MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  return rank;
}

int mpi_world_size() {
  int size = 0;
  check_mpi("init", MPI_Comm_size(MPI_COMM_WORLD, &size));
  return size;
}

std::unique_ptr<Communicator> communicator_from_handle(std::optional<int> handle, Seconds timeout) {
  return make_mpi_communicator(handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD, timeout);
}

}  // namespace

const MpiLibrary* stridemesh_mpi_library() {
  static constexpr MpiLibrary kLibrary{.is_open_mpi = kIsOpenMpi,
                                       .name = mpi_name,
                                       .start = start_mpi,
                                       .is_running = mpi_is_running,
                                       .world_rank = mpi_world_rank,
                                       .world_size = mpi_world_size,
                                       .make_communicator = communicator_from_handle};
  return &kLibrary;
}

}  // namespace stridemesh::detail
