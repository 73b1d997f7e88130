#pragma once

// The subcommands. Each returns the exit code, or throws. Their options are bound in main.cpp, as
// CLI11 is slow to compile.

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/io/format/file_info.h>
#include <stridemesh/tools/command/job.h>
#include <stridemesh/tools/command/start.h>

namespace stridemesh::command {

inline constexpr int kSuccess = 0;
inline constexpr int kFailure = 1;   ///< A check or a run has failed.
inline constexpr int kBadInput = 2;  ///< The usage or the input is wrong.

struct RunOptions {
  StartOptions start;
  std::optional<std::string> input;
  std::optional<std::string> tensor;
  std::optional<std::string> output;
  JobText job;
  bool json = false;
};

/// `arguments` is the command line after the program's name, for the ranks that -n starts.
int run(const RunOptions& options, const std::vector<std::string>& arguments);

struct PlanOptions {
  JobText job;
  std::optional<int> ranks_per_host;
  bool json = false;
  // A weight sync of a whole model, in place of the job's tensor.
  std::optional<std::string> model;
  int trainer_ranks = 256;
  int engine_ranks = 128;
  std::optional<int> tp;
};

int plan(const PlanOptions& options);
int plan_model(const PlanOptions& options);

struct VerifyOptions {
  StartOptions start = {};
  std::uint64_t seed = 0;
  std::int64_t cases = 200;
  bool json = false;
  bool threads = false;
};

int verify(const VerifyOptions& options, const std::vector<std::string>& arguments);

/// verify() on ranks that are already there. Rank 0 prints to `out`.
int verify_on(const Context& context, const VerifyOptions& options, std::ostream& out);

struct InspectOptions {
  std::string path;
  bool json = false;
  bool verify = false;
};

int inspect(const InspectOptions& options);
/// The last line of its report, such as "2 tensors, 1.5 MiB in 1 file".
std::string format_totals(const FileInfo& info);

struct ConvertArguments {
  std::string from;
  std::string to;
  std::optional<std::string> dtype;
  std::optional<std::string> max_file_bytes;
  std::optional<std::string> prefix;
  bool skips_checks = false;
};

int convert(const ConvertArguments& arguments);

bool has_mpirun();

/// Replaces this process with mpirun, so that signals and the exit code pass straight through.
[[noreturn]] void launch(int ranks, const std::vector<std::string>& program);

/// Runs this command again on `ranks` ranks. They report their own errors, so mpirun is kept quiet.
int relaunch_self(int ranks, const std::vector<std::string>& arguments);

}  // namespace stridemesh::command
