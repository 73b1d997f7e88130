#include <chrono>
#include <iostream>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>
#include <sys/resource.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>
#include <stridemesh/tools/command/text.h>
#include <stridemesh/tools/verify/run_cases.h>

namespace stridemesh::command {
namespace {

using detail::concat;

/// What one rank has found, in the forms that it prints.
struct VerifyReport {
  const Context& context;
  std::uint64_t seed;
  cases::Outcome outcome;
  double seconds;

  static std::int64_t peak_memory() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
  }

  std::string repeat() const {
    const bool on_gpus = context.device().type == DeviceType::cuda;
    return concat(
        "stridemesh verify -n ", context.world_size(), " --device ", on_gpus ? "cuda" : "cpu",
        context.comm_name() == "threads" ? " --threads" : " --comm " + context.comm_name(),
        " --seed ", outcome.failure->seed, " --cases 1");
  }

  std::string as_text() const {
    const cases::Tally& tally = outcome.tally;
    const std::string summary =
        format_table({{"job", describe_job(context)},
                      {"passed", concat(tally.cases, " cases from seed ", seed, ", in ",
                                        std::llround(seconds), " s")},
                      {"checked", concat(tally.tensors, " tensors with ", tally.elements,
                                         " elements, from ", tally.ops.size(), " ops")},
                      {"memory", concat(format_bytes(peak_memory()), " at most, on rank 0")}});
    if (!outcome.failure) return summary + "verified\n";
    return concat(summary, "\nthe case of seed ", outcome.failure->seed,
                  ", once shrunk, fails at its last line:\n    ",
                  detail::join(outcome.failure->program, "\n    "), "\n", outcome.failure->fault,
                  "\n\nrepeat with: ", repeat(), "\nFAILED\n");
  }

  std::string as_json() const {
    boost::json::object report;
    report["verified"] = !outcome.failure;
    report["world_size"] = context.world_size();
    report["hosts"] = count_hosts(context);
    report["device"] = to_string(context.device().type);
    report["comm"] = context.comm_name();
    report["seed"] = seed;
    report["cases"] = outcome.tally.cases;
    report["tensors"] = outcome.tally.tensors;
    report["elements"] = outcome.tally.elements;
    report["refusals"] = outcome.tally.refusals;
    report["seconds"] = seconds;
    report["peak_memory_bytes"] = peak_memory();
    boost::json::object& ops = report["ops"].emplace_object();
    for (const auto& [op, calls] : outcome.tally.ops) ops[op] = calls;
    report["failure"] = nullptr;
    if (outcome.failure) {
      boost::json::object& failure = report["failure"].emplace_object();
      failure["seed"] = outcome.failure->seed;
      boost::json::array& program = failure["program"].emplace_array();
      for (const std::string& line : outcome.failure->program) program.emplace_back(line);
      failure["fault"] = outcome.failure->fault;
      failure["repeat"] = repeat();
    }
    return boost::json::serialize(report) + '\n';
  }
};

cases::Outcome run_with_progress(const Context& context, const VerifyOptions& options) {
  ProgressLine line("verifying", context.rank() == 0);
  return cases::run_cases(context, options.seed, options.cases, [&](std::int64_t done) {
    line.show_count(done, options.cases, "cases");
  });
}

int verify_on_threads(const VerifyOptions& options) {
  if (options.start.device == DeviceChoice::cuda || options.start.comm != CommChoice::automatic) {
    detail::fail<ValueError>("verify", "--threads takes neither --device cuda nor --comm");
  }
  return run_threads(options.start.ranks.value_or(1),
                     [&](const Context& context) { return verify_on(context, options, std::cout); })
      .front();
}

}  // namespace

int verify_on(const Context& context, const VerifyOptions& options, std::ostream& out) {
  const auto begin = std::chrono::steady_clock::now();
  cases::Outcome outcome = run_with_progress(context, options);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - begin;
  const VerifyReport report{context, options.seed, std::move(outcome), elapsed.count()};
  const std::optional<cases::Failure>& failure = report.outcome.failure;
  if (context.rank() == 0) {
    out << (options.json ? report.as_json() : report.as_text()) << std::flush;
  } else if (failure && !failure->is_agreed) {
    // Rank 0 may never hear of it.
    std::cerr << concat("stridemesh: ", failure->fault, "\nrepeat with: ", report.repeat(), "\n");
  }
  return failure ? kFailure : kSuccess;
}

int verify(const VerifyOptions& options, const std::vector<std::string>& arguments) {
  if (options.threads || options.start.falls_back_to_threads()) return verify_on_threads(options);
  if (options.start.needs_launch()) return relaunch_self(*options.start.ranks, arguments);
  return verify_on(join_job("verify", options.start), options, std::cout);
}

}  // namespace stridemesh::command
