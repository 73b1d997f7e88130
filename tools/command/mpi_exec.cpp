#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <thread>

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/mpi_launcher.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>
#include <stridemesh/tools/command/text.h>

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

/// Returns only if it fails.
void execute(std::vector<std::string>& command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execv(argv.front(), argv.data());
}

/// The launcher of the MPI that is linked: another one would start ranks that never meet. Where
/// none is linked, it is the first on the PATH, and the ranks load its MPI.
std::optional<std::string> find_mpirun() {
  for (const char* name : {STRIDEMESH_MPIRUN, "mpirun"}) {
    if (auto found = find_program(name)) return found;
  }
  return std::nullopt;
}

/// 0 for any other MPI, whose launcher gets only the standard's `-n`. MPICH's needs no more: it
/// runs as root, takes any number of ranks, binds none and passes the whole environment on.
int open_mpi_version_of(const std::string& mpirun) {
  std::array ends{-1, -1};
  const pid_t child = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) fail<Error>("launch", "cannot start ", mpirun, ": ", std::strerror(errno));
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    std::vector<std::string> command{mpirun, "--version"};
    execute(command);
    _exit(127);
  }
  close(ends[1]);
  std::string report;
  for (char letter = 0; read(ends[0], &letter, 1) > 0;) report += letter;
  close(ends[0]);
  waitpid(child, nullptr, 0);
  for (const std::string_view name : {"(Open MPI) ", "(OpenRTE) "}) {
    const std::size_t at = report.find(name);
    if (at != std::string::npos) return std::atoi(&report[at + name.size()]);
  }
  return 0;
}

struct Mpirun {
  std::vector<std::string> command;
  int open_mpi_version;
};

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0
             ? CPU_COUNT(&cpus)
             : static_cast<int>(std::thread::hardware_concurrency());
}

/// In a scheduler's allocation, mpirun spreads the ranks over its hosts.
bool in_allocation() {
  constexpr std::array kNames{"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"};
  return std::any_of(kNames.begin(), kNames.end(), std::getenv);
}

/// Also sets the environment that the ranks inherit, except what the user has set.
Mpirun prepare_mpirun(int ranks) {
  const std::optional<std::string> mpirun = find_mpirun();
  if (!mpirun) {
    fail<IoError>("launch", "cannot find " STRIDEMESH_MPIRUN ", the launcher of MPI. ",
                  STRIDEMESH_MPIRUN[0] == '/'
                      ? "Install the MPI that stridemesh was built with"
                      : "Install an MPI with `pip install mpich` or `apt-get install openmpi-bin`");
  }
  detail::forget_launcher();
  const int version = open_mpi_version_of(*mpirun);
  // Unbound, the ranks must not each start a thread on every core.
  const int cpus = usable_cpus();
  setenv("OMP_NUM_THREADS", std::to_string(std::max(1, cpus / ranks)).c_str(), /*replace=*/0);
  std::vector<std::string> command{*mpirun, "-n", std::to_string(ranks)};
  if (version == 0) return {command, version};

  // By default it binds one or two ranks to a core each, which leaves OpenMP a single thread.
  command.insert(command.end(), {"--oversubscribe", "--bind-to", "none", "-x", "OMP_NUM_THREADS"});
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  if (ranks > cpus) setenv("OMPI_MCA_mpi_yield_when_idle", "1", /*replace=*/0);
  // Ranks on one host need no network, yet each would complain of a private IPv6 address.
  if (version >= 5 && !in_allocation()) {
    setenv("OMPI_MCA_btl_tcp_disable_family", "6", /*replace=*/0);
  }
  return {command, version};
}

/// Copies what mpirun writes to stderr, without its remark that a rank's exit code was not 0. Open
/// MPI 5 has no option for that.
void relay_errors(int from) {
  const std::string rule = std::string(74, '-') + '\n';
  const std::string remark = rule + "prterun detected that one or more processes exited with";
  std::array<char, 4096> buffer{};
  std::string held;
  for (ssize_t count = 0; (count = read(from, buffer.data(), buffer.size())) > 0;) {
    held.append(buffer.data(), count);
    std::size_t begin = held.find(remark);
    if (begin == std::string::npos) {
      // The end may yet turn into the remark.
      for (begin = 0; !remark.starts_with(std::string_view(held).substr(begin));) ++begin;
    } else if (const auto end = held.find(rule, begin + rule.size()); end != std::string::npos) {
      held.erase(begin, end + rule.size() - begin);
    }
    std::cerr << held.substr(0, begin);
    held.erase(0, begin);
  }
  std::cerr << held;
}

}  // namespace

bool has_mpirun() { return find_mpirun().has_value(); }

void launch(int ranks, const std::vector<std::string>& program) {
  if (program.empty()) fail<ValueError>("launch", "name the program to start; see --help");
  if (!find_program(program.front())) {
    fail<IoError>(
        "launch", "cannot find an executable '", program.front(), "'",
        program.front().ends_with(".py") ? "; to run a script, put python before it" : "");
  }
  std::vector<std::string> command = prepare_mpirun(ranks).command;
  command.insert(command.end(), program.begin(), program.end());
  execute(command);
  fail<Error>("launch", "cannot start ", command.front(), ": ", std::strerror(errno));
}

int relaunch_self(int ranks, const std::vector<std::string>& arguments) {
  pass_terminal_to_ranks();
  // Spares the second that mpirun waits before it passes a non-zero exit code on.
  setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", /*replace=*/0);
  unsetenv("STRIDEMESH_ALONE");  // Or each rank would start ranks in turn.
  Mpirun mpirun = prepare_mpirun(ranks);
  std::vector<std::string>& command = mpirun.command;
  if (mpirun.open_mpi_version == 4) command.emplace_back("--quiet");
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());

  std::array errors{-1, -1};
  const bool relays = mpirun.open_mpi_version >= 5 && pipe2(errors.data(), O_CLOEXEC) == 0;
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // No rank outlives the command.
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (relays) dup2(errors[1], STDERR_FILENO);
    execute(command);
    _exit(127);
  }
  if (relays) {
    close(errors[1]);
    relay_errors(errors[0]);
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
