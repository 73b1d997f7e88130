#include <chrono>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/profiler.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dense/trace_file.h>

namespace stridemesh::detail {
namespace {

/// The variable is a switch or a path.
const char* trace_path() {
  const char* value = std::getenv("STRIDEMESH_TRACE");
  if (value == nullptr) return nullptr;
  const std::optional<bool> is_on = match_switch(value);
  if (!is_on) return value;
  return *is_on ? "stridemesh-trace.json" : nullptr;
}

int rank_from_launcher() {
  for (const char* name :
       {"OMPI_COMM_WORLD_RANK", "RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    if (const char* rank = std::getenv(name)) return static_cast<int>(std::strtol(rank, {}, 10));
  }
  return 0;
}

/// Collects the events of all threads. A thread of its own writes them, so that ops never wait for
/// the disk, and a job that hangs or is killed still leaves its trace.
class Recorder {
 public:
  explicit Recorder(const std::string& path) : file_(path) {
    std::thread([this] {
      while (true) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        flush();
      }
    }).detach();
  }

  void add(std::string_view event) {
    if (is_forked_child()) return;
    const std::lock_guard lock(events_mutex_);
    events_.append(",\n").append(event);
  }

  /// After the last flush nothing is written, so the end of the process cuts no write short.
  void flush(bool is_last = false) noexcept {
    if (is_forked_child()) return;
    const std::lock_guard writing(file_mutex_);
    std::unique_lock collecting(events_mutex_);
    const std::string events = std::exchange(events_, {});
    collecting.unlock();
    if (file_ && !events.empty()) file_->append(events);
    if (is_last) file_.reset();
  }

 private:
  /// It has a copy of its parent's events and locks, but no thread to write.
  bool is_forked_child() const { return getpid() != process_; }

  const pid_t process_ = getpid();
  std::mutex file_mutex_;
  std::optional<TraceFile> file_;
  std::mutex events_mutex_;
  std::string events_;
};

Recorder* recorder();

Recorder* new_recorder() {
  if (trace_path() == nullptr) return nullptr;
  std::string path = trace_path();
  if (const std::size_t mark = path.find("%r"); mark != std::string::npos) {
    path.replace(mark, 2, std::to_string(rank_from_launcher()));
  }
  auto* const made = new Recorder(path);
  std::atexit([] { recorder()->flush(/*is_last=*/true); });
  return made;
}

/// Null without STRIDEMESH_TRACE. Never destroyed, since static tensors may outlive all else.
Recorder* recorder() {
  return lasting([] {
    // There must be only one, and a fork must wait until it is made.
    const std::lock_guard lock(lasting([] { return ForkSafe<>(); }));
    return lasting([] { return new_recorder(); });
  });
}

std::string json_text(std::string_view text) {
  return is_utf8(text) ? json_string(text) : json_string(printable(text));
}

/// A rank is shown as a process.
void record(std::string_view phase, std::string_view fields) {
  Recorder* const target = recorder();
  if (target == nullptr) return;
  const int rank = traced_rank();
  thread_local const pid_t thread = gettid();
  thread_local int named_rank = -1;
  if (std::exchange(named_rank, rank) != rank) {
    target->add(concat(R"({"ph":"M","name":"process_name","pid":)", rank,
                       R"(,"args":{"name":"rank )", rank, R"("}})"));
  }
  // The wall clock is the only one that hosts share.
  const std::int64_t now =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  target->add(concat(R"({"ph":")", phase, R"(","pid":)", rank, R"(,"tid":)", thread, R"(,"ts":)",
                     now / 1000, ".", now / 100 % 10, fields, "}"));
}

std::string event_fields(TraceKind kind, std::string_view name, std::string_view details) {
  const char* category = kind == TraceKind::op     ? "op"
                         : kind == TraceKind::copy ? "copy"
                                                   : "message";
  return concat(R"(,"cat":")", category, R"(","name":)", json_text(name),
                details.empty() ? "" : concat(R"(,"args":{"what":)", json_text(details), "}"));
}

}  // namespace

bool tracing_was_asked_for() { return trace_path() != nullptr || profiler_is_attached(); }

void begin_span(TraceKind kind, std::string_view name, std::string_view details) {
  if (recorder() != nullptr) record("B", event_fields(kind, name, details));
  push_profiler_range(name);
}

void end_span() noexcept {
  pop_profiler_range();
  try {
    record("E", "");
  } catch (
      const std::exception&) {  // NOLINT(bugprone-empty-catch): no memory; the span stays open.
  }
}

void trace_instant(TraceKind kind, std::string_view name, std::string_view details) {
  if (recorder() != nullptr) record("i", event_fields(kind, name, details));
}

void flush_trace() noexcept {
  try {
    if (is_tracing() && recorder() != nullptr) recorder()->flush();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first event reported it.
  }
}

int& traced_rank() {
  thread_local int rank = rank_from_launcher();
  return rank;
}

}  // namespace stridemesh::detail
