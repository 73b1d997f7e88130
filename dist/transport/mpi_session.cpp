// See Note [Leaving an MPI job] in mpi_session.h.

#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/scalar.h>
#include <stridemesh/dist/transport/mpi_session.h>
#include <stridemesh/dist/transport/mpi_world.h>

namespace stridemesh::detail {
namespace {

enum Tag : int { tell_me_when_you_leave, leaving };

/// How long a rank that exits with an error waits for the others to exit too.
constexpr std::chrono::seconds kFailingRankPatience{5};

/// MPI starts once in a process, so this much has to be global.
struct Session {
  std::mutex mutex;
  MPI_Comm notices = MPI_COMM_NULL;
  int exit_status = 0;  // Every notice carries it.
  std::set<int> asked;
  std::map<int, int> gone;  // With their exit statuses.
  std::list<std::string> forgotten;
  std::atomic<bool> failed = false;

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

/// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI still works.
int leave_with_host(MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*unused*/) {
  session().wait_until_all_leave();
  return MPI_SUCCESS;
}

}  // namespace

bool mpi_is_running() {
  if (is_fork_of_a_rank()) return false;
  int started = 0;
  int finalized = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finalized);
  return started != 0 && finalized == 0;
}

void check_mpi(std::string_view op, int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail<CommError>(op, std::string_view(text.data(), length));
}

std::vector<int> world_ranks_of(MPI_Comm comm) {
  int size = 0;
  MPI_Group own = MPI_GROUP_NULL;
  MPI_Group world = MPI_GROUP_NULL;
  check_mpi("init", MPI_Comm_size(comm, &size));
  check_mpi("init", MPI_Comm_group(comm, &own));
  check_mpi("init", MPI_Comm_group(MPI_COMM_WORLD, &world));
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<int> in_world(size);
  check_mpi("init", MPI_Group_translate_ranks(own, size, ranks.data(), world, in_world.data()));
  MPI_Group_free(&own);
  MPI_Group_free(&world);
  return in_world;
}

MPI_Comm duplicate(MPI_Comm parent, Seconds timeout) {
  int rank = 0;
  check_mpi("init", MPI_Comm_rank(parent, &rank));
  // Each rank watches the next, so one that has left is noticed, and few messages are sent.
  const std::vector<int> world_ranks = world_ranks_of(parent);
  const int next = (rank + 1) % static_cast<int>(world_ranks.size());

  auto copy = std::make_unique<MPI_Comm>(MPI_COMM_NULL);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi("init", MPI_Comm_idup(parent, copy.get(), &request));
  const auto deadline = deadline_after(timeout);
  auto next_look = deadline_after(kWaitSlice);
  try {
    for (int done = 0, looks = 0;; std::this_thread::yield()) {
      check_mpi("init", MPI_Test(&request, &done, MPI_STATUS_IGNORE));
      if (done != 0) break;
      if (std::chrono::steady_clock::now() < next_look) continue;
      next_look = deadline_after(kWaitSlice);
      poll_interrupt();
      if (std::chrono::steady_clock::now() >= deadline) {
        fail<CommError>("init", "rank ", rank, " timed out after ", Scalar(timeout.count()),
                        " s of waiting for the other ranks to call init; STRIDEMESH_TIMEOUT sets ",
                        "the limit");
      }
      if (++looks % 25 != 0) continue;
      if (const std::optional<int> status = exit_status_of(world_ranks[next])) {
        fail<CommError>("init", departure_cause(rank, next, *status));
      }
    }
  } catch (...) {
    // The request cannot be cancelled, so MPI may yet write the handle.
    static_cast<void>(copy.release());
    mark_job_failed();
    throw;
  }
  check_mpi("init", MPI_Comm_set_errhandler(*copy, MPI_ERRORS_RETURN));
  return *copy;
}

void open_notices(Seconds timeout) {
  MPI_Comm notices = duplicate(MPI_COMM_WORLD, timeout);
  const std::lock_guard lock(session().mutex);
  session().notices = notices;
}

bool wait_until_all_leave(int exit_status) {
  Session& own = session();
  if (own.failed || own.notices == MPI_COMM_NULL) return false;
  own.exit_status = exit_status;
  return own.wait_until_all_leave();
}

void abort_job(int status) {
  std::fflush(nullptr);
  // The launcher drops what it has not yet read of the ranks' output.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  MPI_Abort(MPI_COMM_WORLD, status);
}

void watch_departures(Seconds timeout) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (session().notices != MPI_COMM_NULL) return;
  open_notices(timeout);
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

void forgive_failures() { session().failed = false; }

}  // namespace stridemesh::detail
