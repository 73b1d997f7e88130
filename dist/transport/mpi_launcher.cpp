#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dist/transport/mpi_launcher.h>

namespace stridemesh::detail {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<int> number_in(const char* name) {
  const std::optional<int> number = parse_number<int>(variable(name));
  return number >= 0 ? number : std::nullopt;
}

std::optional<Launcher> find_mpirun() {
  if (const auto size = number_in("OMPI_COMM_WORLD_SIZE")) {
    return Launcher{Launcher::Kind::open_mpi, *size, number_in("OMPI_COMM_WORLD_LOCAL_RANK")};
  }
  const auto size = number_in("PMI_SIZE");
  const auto local_rank = number_in("MPI_LOCALRANKID");
  if (size && local_rank) return Launcher{Launcher::Kind::hydra, *size, local_rank};
  return std::nullopt;
}

/// A batch script is no step: it is one process, however many tasks its job may start.
std::optional<Launcher> find_resource_manager() {
  const auto tasks = number_in("SLURM_STEP_NUM_TASKS");
  const auto size = number_in("PMI_SIZE");
  if (tasks && size.value_or(*tasks) == *tasks) {
    return Launcher{Launcher::Kind::slurm, *tasks, number_in("SLURM_LOCALID")};
  }
  for (const char* name : {"PMIX_RANK", "PMI_RANK"}) {
    if (const auto rank = number_in(name)) {
      return Launcher{Launcher::Kind::pmi, size.value_or(*rank + 1), std::nullopt};
    }
  }
  return std::nullopt;
}

/// What tells one place in one job from all others that a process could inherit.
std::string describe_place() {
  std::string place;
  for (const char* name : {"PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "PMI_FD", "SLURM_JOB_ID",
                           "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"}) {
    place += concat(variable(name), "/");
  }
  return place;
}

}  // namespace

std::optional<Launcher> find_launcher() {
  const std::optional<Launcher> mpirun = find_mpirun();
  const std::optional<Launcher> outer = mpirun ? mpirun : find_resource_manager();
  const auto workers = number_in("WORLD_SIZE");
  if (!workers || !number_in("RANK")) return outer;
  // Scripts and pods set these two for PyTorch's sake, around mpirun or to repeat what it says.
  const bool is_torchrun = !variable("TORCHELASTIC_RUN_ID").empty();
  if (outer && (outer->size == *workers || (!is_torchrun && (mpirun || *workers == 1)))) {
    return outer;
  }
  return Launcher{Launcher::Kind::torchrun, *workers, number_in("LOCAL_RANK")};
}

bool environment_says_alone() { return environment_switch("STRIDEMESH_ALONE"); }

void take_place_in_job() {
  if (place_is_taken()) return;
  // MPI has read it, and no child can use it. It alone shows that MPICH has started another job.
  unsetenv("PMI_FD");
  setenv(kPlaceVariables[0], describe_place().c_str(), /*replace=*/1);
}

bool place_is_taken() { return variable(kPlaceVariables[0]) == describe_place(); }

void forget_launcher() {
  constexpr std::array kPrefixes{"OMPI_COMM_WORLD_",
                                 "OMPI_UNIVERSE_SIZE=",
                                 "OMPI_MCA_ess",
                                 "OMPI_MCA_orte_",
                                 "OMPI_MCA_pmix=",
                                 "PMIX_",
                                 "PMI_",
                                 "MPI_LOCAL"};
  unsetenv("TORCHELASTIC_RUN_ID");
  if (!find_mpirun() && !place_is_taken()) return;
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto starts = [&](const char* prefix) { return text.starts_with(prefix); };
    if (std::ranges::any_of(kPrefixes, starts) && !starts("PMIX_MCA_")) {
      names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

}  // namespace stridemesh::detail
