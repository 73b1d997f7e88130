// See Note [Leaving an MPI job] in mpi_session.h.

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/comm/mpi_session.h>
#include <stridemesh/dist/comm/mpi_world.h>

namespace stridemesh::detail {
namespace {

enum Tag : int { tell_me_when_you_leave, leaving };

/// MPI starts once in a process, so this much has to be global.
struct Session {
  std::mutex mutex;
  MPI_Comm notices = MPI_COMM_NULL;  // Null unless we started MPI.
  pid_t process = 0;
  std::set<int> asked;
  std::set<int> gone;
  std::atomic<bool> failed = false;

  void notify(int rank, Tag tag) const {
    MPI_Request request = MPI_REQUEST_NULL;
    if (MPI_Isend(nullptr, 0, MPI_BYTE, rank, tag, notices, &request) == MPI_SUCCESS) {
      MPI_Request_free(&request);
    }
  }

  /// The sender of the next notice with this tag, if there is one.
  std::optional<int> take_notice(Tag tag) const {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, notices, &found, &status);
    if (found == 0) return std::nullopt;
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, tag, notices, MPI_STATUS_IGNORE);
    return status.MPI_SOURCE;
  }
};

/// Never destroyed: a static context may use it after every other static has gone.
Session& session() {
  static auto* const instance = new Session;
  return *instance;
}

void leave_job() {
  const Session& own = session();
  // A forked child inherits this handler, but is no rank.
  if (getpid() != own.process || own.failed || !mpi_is_running()) return;
  std::fflush(nullptr);  // mpirun may kill this rank from here on.
  MPI_Request barrier = MPI_REQUEST_NULL;
  if (MPI_Ibarrier(own.notices, &barrier) != MPI_SUCCESS) return;
  for (int all_leaving = 0; all_leaving == 0;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    while (const auto rank = own.take_notice(tell_me_when_you_leave)) own.notify(*rank, leaving);
    if (MPI_Test(&barrier, &all_leaving, MPI_STATUS_IGNORE) != MPI_SUCCESS) return;
  }
  while (own.take_notice(leaving)) {
  }
  MPI_Finalize();
}

bool mpi_was_started() {
  int started = 0;
  MPI_Initialized(&started);
  return started != 0;
}

}  // namespace

bool mpi_is_running() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized == 0 && mpi_was_started();
}

void check_mpi(std::string_view op, int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<CommError>(op, std::string_view(text.data(), length));
}

bool in_mpi_job() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (std::getenv(name) != nullptr) return true;
  }
  return mpi_was_started();
}

int join_mpi_job(int* argc, char*** argv) {
  Session& own = session();
  const std::lock_guard lock(own.mutex);
  if (!mpi_was_started()) {
    int provided = 0;
    check_mpi("init", MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided));
    check_mpi("init", MPI_Comm_dup(MPI_COMM_WORLD, &own.notices));
    check_mpi("init", MPI_Comm_set_errhandler(own.notices, MPI_ERRORS_RETURN));
    own.process = getpid();
    std::atexit(leave_job);
  }
  if (!mpi_is_running()) fail<CommError>("init", "MPI has been finalized and cannot start again");
  int rank = 0;
  check_mpi("init", MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  return rank;
}

bool has_left_job(int world_rank) {
  Session& own = session();
  const std::lock_guard lock(own.mutex);
  if (own.notices == MPI_COMM_NULL) return false;
  if (own.asked.insert(world_rank).second) own.notify(world_rank, tell_me_when_you_leave);
  while (const auto rank = own.take_notice(leaving)) own.gone.insert(*rank);
  return own.gone.contains(world_rank);
}

void mark_job_failed() { session().failed = true; }

}  // namespace stridemesh::detail
