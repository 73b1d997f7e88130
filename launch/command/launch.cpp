#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/launch/command/commands.h>
#include <stridemesh/launch/command/progress_line.h>
#include <stridemesh/launch/command/text.h>

namespace stridemesh::command {
namespace {

using detail::fail;

bool can_run(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

/// Looks where mpirun would: on the PATH, then in the current folder.
std::optional<std::string> find_program(const std::string& name) {
  const char* path = std::getenv("PATH");
  if (path != nullptr && name.find('/') == std::string::npos) {
    for (const std::string_view folder : split_text(path, ':')) {
      const std::filesystem::path candidate = std::filesystem::path(folder) / name;
      if (can_run(candidate)) return candidate;
    }
  }
  return can_run(name) ? std::optional(name) : std::nullopt;
}

/// The launcher of the MPI that we were built with: another one would start ranks that never meet.
std::string find_mpirun() {
  for (const char* name : {STRIDEMESH_MPIRUN, "mpirun"}) {
    if (const auto found = find_program(name)) return *found;
  }
  fail<IoError>("launch", "cannot find mpirun; install Open MPI");
}

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0
             ? CPU_COUNT(&cpus)
             : static_cast<int>(std::thread::hardware_concurrency());
}

/// Also sets the environment that the ranks inherit, except what the user has set.
std::vector<std::string> prepare_mpirun(int ranks) {
  // By default mpirun binds one or two ranks to a core each, which leaves OpenMP a single thread.
  // Unbound, the ranks must not each start a thread on every core.
  const int cpus = usable_cpus();
  setenv("OMP_NUM_THREADS", std::to_string(std::max(1, cpus / ranks)).c_str(), /*replace=*/0);
  if (ranks > cpus) setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*replace=*/0);
  std::vector<std::string> command{
      find_mpirun(), "--oversubscribe", "--bind-to", "none",
      "-x",          "OMP_NUM_THREADS", "-n",        std::to_string(ranks)};
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  return command;
}

/// Returns only if it fails.
void execute(std::vector<std::string>& command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execv(argv.front(), argv.data());
}

}  // namespace

void launch(int ranks, const std::vector<std::string>& program) {
  if (program.empty()) fail<ValueError>("launch", "name the program to start; see --help");
  if (!find_program(program.front())) {
    fail<IoError>("launch", "cannot find an executable '", program.front(), "'");
  }
  std::vector<std::string> command = prepare_mpirun(ranks);
  command.insert(command.end(), program.begin(), program.end());
  execute(command);
  fail<Error>("launch", "cannot start ", command.front(), ": ", std::strerror(errno));
}

int relaunch_self(int ranks, const std::vector<std::string>& arguments) {
  pass_terminal_to_ranks();
  // Spares the second that mpirun waits before it passes a non-zero exit code on.
  setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", /*replace=*/0);
  std::vector<std::string> command = prepare_mpirun(ranks);
  command.insert(command.end(), {"--quiet", "--stdin", "none"});
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());

  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // No rank outlives the command.
    execute(command);
    _exit(127);
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) < 0) {
    fail<Error>("launch", "cannot start ", command.front(), ": ", std::strerror(errno));
  }
  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  if (code <= kBadInput) return code;
  fail<Error>("launch", "the job ended with status ", code,
              "; for mpirun's report, put `stridemesh launch -n ", ranks, "` before the command");
}

}  // namespace stridemesh::command
