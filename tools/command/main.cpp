#include <iostream>
#include <map>

#include <CLI/CLI.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dist/transport/mpi_world.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/version.h>

namespace stridemesh::command {
namespace {

CLI::Validator is_count() { return CLI::Range(1, kMostRanks).description(""); }

/// respell_ranks_flag() turns mpirun's -np into --np, as CLI11 has no long option with one dash.
constexpr const char* kRanksFlags = "-n,--np,--ranks";

/// CLI11 would read "" as a value that was not given, and "[a,b]" as two values.
CLI::Option* add_text(CLI::App& app, const std::string& flag, std::optional<std::string>& text,
                      const std::string& type, const std::string& help) {
  const auto keep = [&text](const CLI::results_t& values) {
    text = values.back();
    return true;
  };
  return app.add_option(flag, keep, help)->type_name(type);
}

void add_job_options(CLI::App& app, JobText& job) {
  add_text(app, "--shape", job.shape, "SIZES", "The tensor's shape, such as 512x64; \"\" is 0-d");
  add_text(app, "--dtype", job.dtype, "NAME", "The tensor's dtype (default: float32)");
  add_text(app, "--mesh", job.mesh, "SIZES", "The grid of ranks, such as 2x2");
  add_text(app, "--mesh-ranks", job.mesh_ranks, "RANKS", "The mesh's ranks, such as 3,1 or 0:4");
  add_text(app, "--placements", job.placements, "LIST",
           "For each mesh axis S<dim>, S<dim>[sizes], S<dim>b<block>, R or P, such as S0,R");
  add_text(app, "--view", job.view, "CHAIN", "Such as \"[::-1, 3::2].T.diagonal(1)\"");
  add_text(app, "--to", job.to, "LIST", "The placements to reshard to");
  add_text(app, "--to-mesh", job.to_mesh, "SIZES", "The mesh to reshard to (default: the same)");
  add_text(app, "--to-ranks", job.to_ranks, "RANKS", "That mesh's ranks, such as 4:6");
}

void add_start_options(CLI::App& app, StartOptions& options) {
  app.add_option(kRanksFlags, options.ranks,
                 "Start this many ranks (default: join the current job)")
      ->check(is_count());
  const auto choose_device = [&options](const std::string& text) {
    const std::optional<detail::TypedDevice> device = detail::match_device(text);
    if (!device && detail::folded(text) != "auto") {
      detail::refuse_text({"--device"}, text, "a device", "give auto, cpu, cuda or cuda:N");
    }
    if (!device) return;
    options.device = device->type == DeviceType::cpu ? DeviceChoice::cpu : DeviceChoice::cuda;
    options.device_index = device->index;
  };
  app.add_option_function<std::string>("--device", choose_device, "Where the shards lie")
      ->type_name("auto|cpu|cuda|cuda:N");
  const auto choose_comm = [&options](const std::string& text) {
    const std::map<std::string, CommChoice> names{
        {"auto", CommChoice::automatic}, {"mpi", CommChoice::mpi}, {"nccl", CommChoice::nccl}};
    const auto found = names.find(detail::folded(text));
    if (found == names.end()) {
      detail::refuse_text({"--comm"}, text, "a communicator", "give auto, mpi or nccl");
    }
    options.comm = found->second;
  };
  app.add_option_function<std::string>("--comm", choose_comm, "How they travel")
      ->type_name("auto|mpi|nccl");
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App* run =
      app.add_subcommand("run", "Shard, view, reshard and gather an array, and check it");
  add_start_options(*run, options.start);
  CLI::Option* input = add_text(*run, "--input", options.input, "FILE",
                                "An .npy file or a checkpoint (default: an array is generated)");
  add_text(*run, "--tensor", options.tensor, "NAME",
           "The tensor's name in the checkpoint and in the output");
  add_job_options(*run, options.job);
  input->excludes("--shape")->excludes("--dtype");
  add_text(*run, "--output", options.output, "FILE",
           "Save the verified result as .npy or .safetensors");
  run->add_flag("--json", options.json, "Print for machines");
  return run;
}

CLI::App* add_plan(CLI::App& app, PlanOptions& options) {
  CLI::App* plan =
      app.add_subcommand("plan", "Explain a reshard or a weight sync without running it");
  add_job_options(*plan, options.job);
  CLI::Option* model = add_text(*plan, "--model", options.model, "kimi-k2|CONFIG",
                                "Plan a weight sync of this model, or of a config.json's");
  for (const char* flag : {"--shape", "--mesh", "--mesh-ranks", "--placements", "--view", "--to",
                           "--to-mesh", "--to-ranks"}) {
    model->excludes(flag);
  }
  constexpr int kMostSyncRanks = 4096;
  for (CLI::Option* count :
       {plan->add_option("--trainer-ranks", options.trainer_ranks, "Default: 256"),
        plan->add_option("--engine-ranks", options.engine_ranks, "Default: 128"),
        plan->add_option("--tp", options.tp,
                         "The engine's tensor parallelism (default: a host)")}) {
    count->check(CLI::Range(1, kMostSyncRanks).description(""))->needs(model);
  }
  plan->add_option("--ranks-per-host", options.ranks_per_host,
                   "Default: all on one host, or 8 with --model")
      ->check(is_count());
  plan->add_flag("--json", options.json, "Print for machines");
  return plan;
}

/// CLI11 would wrap a negative number, and clamp one that is too large.
template <class Number>
void add_number(CLI::App& app, const std::string& flag, Number& number, std::int64_t least,
                const std::string& help) {
  const auto keep = [&number, flag, least](const CLI::results_t& values) {
    const std::optional<std::int64_t> value = detail::parse_number(values.back());
    if (!value || *value < least) {
      detail::fail<ValueError>(flag, "expected a whole number of at least ", least, ", but got '",
                               values.back(), "'");
    }
    number = *value;
    return true;
  };
  app.add_option(flag, keep, help)->type_name("N");
}

CLI::App* add_verify(CLI::App& app, VerifyOptions& options) {
  CLI::App* command =
      app.add_subcommand("verify", "Check the ranks and devices with random programs");
  add_start_options(*command, options.start);
  add_number(*command, "--seed", options.seed, 0, "The first case's seed (default: 0)");
  add_number(*command, "--cases", options.cases, 1, "How many programs (default: 200)");
  command->add_flag("--threads", options.threads, "Run the ranks as threads, on the CPU");
  command->add_flag("--json", options.json, "Print for machines");
  return command;
}

CLI::App* add_inspect(CLI::App& app, InspectOptions& options) {
  CLI::App* command = app.add_subcommand("inspect", "List the tensors in a file or folder");
  command->add_option("path", options.path, "A file, a Hugging Face folder or a DCP folder")
      ->required();
  command->add_flag("--verify", options.verify, "Read the tensors, and check their checksums");
  command->add_flag("--json", options.json, "Print for machines");
  return command;
}

CLI::App* add_convert(CLI::App& app, ConvertArguments& arguments) {
  CLI::App* command = app.add_subcommand("convert", "Turn a checkpoint into safetensors");
  command->add_option("from", arguments.from, "Anything that inspect takes")->required();
  command->add_option("to", arguments.to, "A folder, or a .safetensors file")->required();
  add_text(*command, "--dtype", arguments.dtype, "NAME",
           "Store floats as this, such as bf16; the scales of float8 weights are applied");
  add_text(*command, "--max-file-bytes", arguments.max_file_bytes, "SIZE",
           "The most in one file of a folder (default: 5GB)");
  add_text(*command, "--prefix", arguments.prefix, "TEXT",
           "Keep only the names that begin with this, and take it off");
  command->add_flag("--no-verify", arguments.skips_checks, "Do not check the source's checksums");
  return command;
}

/// `launch`'s own options end at "--" or at the program's name. Returns what follows them.
std::vector<std::string> take_program(std::vector<std::string>& arguments) {
  if (arguments.empty() || arguments.front() != "launch") return {};
  auto end = arguments.begin() + 1;
  while (end != arguments.end() && end->starts_with('-') && *end != "--") {
    const bool takes_value = *end == "-n" || *end == "-np" || *end == "--np" || *end == "--ranks";
    end += takes_value && end + 1 != arguments.end() ? 2 : 1;
  }
  std::vector program(end != arguments.end() && *end == "--" ? end + 1 : end, arguments.end());
  arguments.erase(end, arguments.end());
  return program;
}

/// Turns "-np 2", "-np2", "-np=2" and "-n=2" into what CLI11 reads.
void respell_ranks_flag(std::vector<std::string>& arguments) {
  if (arguments.empty() || arguments.front() == "inspect" || arguments.front() == "convert") return;
  for (std::string& word : arguments) {
    if (word == "-np") {
      word = "--np";
    } else if (word.starts_with("-np") || word.starts_with("-n=")) {
      word = detail::concat("--np=", word.substr(word.starts_with("-np=") ? 4 : 3));
    }
  }
}

int dispatch(std::vector<std::string> arguments) {
  CLI::App app("Sharded, strided tensors", "stridemesh");
  app.set_version_flag("--version", "stridemesh " STRIDEMESH_VERSION);
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();

  RunOptions run_options;
  const CLI::App* run_command = add_run(app, run_options);
  PlanOptions plan_options;
  const CLI::App* plan_command = add_plan(app, plan_options);
  VerifyOptions verify_options;
  const CLI::App* verify_command = add_verify(app, verify_options);
  InspectOptions inspect_options;
  const CLI::App* inspect_command = add_inspect(app, inspect_options);
  ConvertArguments convert_arguments;
  const CLI::App* convert_command = add_convert(app, convert_arguments);
  int launch_ranks = 0;
  CLI::App* launch_command = app.add_subcommand("launch", "Start a program on several ranks");
  launch_command->add_option(kRanksFlags, launch_ranks, "How many")->required()->check(is_count());
  launch_command->footer(
      "The program and its arguments follow: launch -n 4 [--] PROGRAM [ARGS...]");

  const std::vector<std::string> program = take_program(arguments);
  respell_ranks_flag(arguments);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    // CLI11 names an option by its long form, and the manual by -n.
    std::string cause = error.what();
    if (cause.starts_with("--np")) cause.replace(0, 4, "-n");
    detail::fail<ValueError>("usage", cause, "; see --help");
  }
  if (run_command->parsed()) return run(run_options, arguments);
  if (plan_command->parsed()) return plan(plan_options);
  if (verify_command->parsed()) return verify(verify_options, arguments);
  if (inspect_command->parsed()) return inspect(inspect_options);
  if (convert_command->parsed()) return convert(convert_arguments);
  if (launch_command->parsed()) launch(launch_ranks, program);
  std::cerr << app.help();
  return kBadInput;
}

template <class... Errors>
bool is_any_of(const std::exception& error) {
  return ((dynamic_cast<const Errors*>(&error) != nullptr) || ...);
}

/// 0 in a process that is alone or cannot join its job, so that it speaks for itself.
int rank_in_job() {
  try {
    return detail::in_mpi_job() ? detail::join_mpi_job(std::chrono::minutes(1)) : 0;
  } catch (const Error&) {
    return 0;
  }
}

int report(const std::exception& error) {
  const std::string_view text = error.what();
  const bool is_bad_input = is_any_of<IndexError, ValueError, TypeError, IoError>(error) ||
                            (is_any_of<DeviceError>(error) && text.starts_with("[init]"));
  // Every rank throws for bad input, so one speaks. Having joined the job, the others wait for it
  // at exit; otherwise mpirun could end it before it has spoken.
  const int rank = rank_in_job();
  if (rank == 0 || !is_bad_input) {
    std::cerr << detail::concat(
        "stridemesh: ", rank == 0 ? "" : detail::concat("rank ", rank, ": "),
        is_any_of<std::bad_alloc>(error) ? "out of memory" : text, "\n");
  }
  return is_bad_input ? kBadInput : kFailure;
}

}  // namespace
}  // namespace stridemesh::command

int main(int argc, char** argv) {
  try {
    return stridemesh::command::dispatch({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return stridemesh::command::report(error);
  }
}
