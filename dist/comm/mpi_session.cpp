// See Note [Leaving an MPI job] in mpi_session.h.

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/comm/mpi_session.h>
#include <stridemesh/dist/comm/mpi_world.h>

namespace stridemesh::detail {
namespace {

enum Tag : int { tell_me_when_you_leave, leaving };

/// How long a rank that exits with an error waits for the others to exit too.
constexpr std::chrono::seconds kFailingRankPatience{5};

/// MPI starts once in a process, so this much has to be global.
struct Session {
  std::mutex mutex;
  MPI_Comm notices = MPI_COMM_NULL;
  pid_t process = 0;
  int exit_status = 0;  // Every notice carries it.
  std::set<int> asked;
  std::map<int, int> gone;  // With their exit statuses.
  std::list<std::string> forgotten;
  std::atomic<bool> failed = false;

  void open_notices() {
    check_mpi("init", MPI_Comm_dup(MPI_COMM_WORLD, &notices));
    check_mpi("init", MPI_Comm_set_errhandler(notices, MPI_ERRORS_RETURN));
  }

  void notify(int rank, Tag tag) const {
    MPI_Request request = MPI_REQUEST_NULL;
    if (MPI_Isend(&exit_status, 1, MPI_INT, rank, tag, notices, &request) == MPI_SUCCESS) {
      MPI_Request_free(&request);
    }
  }

  /// The sender of the next notice with this tag, if there is one, and its exit status.
  std::optional<std::pair<int, int>> take_notice(Tag tag) const {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, notices, &found, &status);
    if (found == 0) return std::nullopt;
    int value = 0;
    MPI_Recv(&value, 1, MPI_INT, status.MPI_SOURCE, tag, notices, MPI_STATUS_IGNORE);
    return std::pair(status.MPI_SOURCE, value);
  }

  /// Answers those who ask. Returns whether all ranks came to leave.
  bool wait_until_all_leave() const {
    std::fflush(nullptr);  // mpirun may kill this rank from here on.
    const auto deadline = deadline_after(kFailingRankPatience);
    MPI_Request barrier = MPI_REQUEST_NULL;
    if (MPI_Ibarrier(notices, &barrier) != MPI_SUCCESS) return false;
    for (int all_leaving = 0; all_leaving == 0;) {
      if (exit_status != 0 && std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      while (const auto asker = take_notice(tell_me_when_you_leave)) notify(asker->first, leaving);
      if (MPI_Test(&barrier, &all_leaving, MPI_STATUS_IGNORE) != MPI_SUCCESS) return false;
    }
    while (take_notice(leaving)) {
    }
    return true;
  }
};

/// Never destroyed: a static context may use it after every other static has gone.
Session& session() {
  static auto* const instance = new Session;
  return *instance;
}

void leave_job(int status, void* /*unused*/) {
  Session& own = session();
  // A forked child inherits this handler, but is no rank.
  if (getpid() != own.process || own.failed || !mpi_is_running()) return;
  own.exit_status = status;
  if (own.wait_until_all_leave()) MPI_Finalize();
}

/// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI still works.
int leave_with_host(MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*unused*/) {
  session().wait_until_all_leave();
  return MPI_SUCCESS;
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
    own.open_notices();
    own.process = getpid();
    on_exit(leave_job, nullptr);
  }
  if (!mpi_is_running()) fail<CommError>("init", "MPI has been finalized and cannot start again");
  int rank = 0;
  check_mpi("init", MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  return rank;
}

void watch_departures() {
  Session& own = session();
  const std::lock_guard lock(own.mutex);
  if (own.notices != MPI_COMM_NULL) return;
  own.open_notices();
  int key = MPI_KEYVAL_INVALID;
  check_mpi("init", MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, leave_with_host, &key, nullptr));
  check_mpi("init", MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr));
  check_mpi("init", MPI_Comm_free_keyval(&key));
}

std::optional<int> exit_status_of(int world_rank) {
  Session& own = session();
  const std::lock_guard lock(own.mutex);
  if (own.notices == MPI_COMM_NULL || world_rank == MPI_UNDEFINED) return std::nullopt;
  if (own.asked.insert(world_rank).second) own.notify(world_rank, tell_me_when_you_leave);
  while (const auto notice = own.take_notice(leaving)) own.gone.insert(*notice);
  const auto found = own.gone.find(world_rank);
  return found == own.gone.end() ? std::nullopt : std::optional(found->second);
}

void send_and_forget(MPI_Comm comm, int peer, int tag, std::string bytes) {
  Session& own = session();
  const std::lock_guard lock(own.mutex);
  const std::string& kept = own.forgotten.emplace_back(std::move(bytes));
  MPI_Request request = MPI_REQUEST_NULL;
  const int count = static_cast<int>(kept.size());
  if (MPI_Isend(kept.data(), count, MPI_BYTE, peer, tag, comm, &request) == MPI_SUCCESS) {
    MPI_Request_free(&request);
  }
}

void mark_job_failed() { session().failed = true; }

}  // namespace stridemesh::detail
