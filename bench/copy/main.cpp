// Times strided copies beside a memcpy of the same traffic. docs/performance.md has the method.

#include <cstdio>
#include <exception>

#include <CLI/CLI.hpp>

#include "report.h"

namespace stridemesh::bench {
namespace {

int run(int argc, char** argv) {
  std::string device_name = "cpu";
  bool thread_time = false;
  int samples = 9;
  int layouts = 16;
  std::uint64_t seed = 1;
  CLI::App app("Strided copies beside memcpy. Also takes --benchmark_filter=REGEX and the like.");
  app.option_defaults()->always_capture_default();
  app.add_option("--device", device_name, "Where to copy")->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--samples", samples, "Timings of each case")->check(CLI::PositiveNumber);
  app.add_option("--layouts", layouts, "Random layouts")->check(CLI::NonNegativeNumber);
  app.add_option("--seed", seed, "Seed of the random layouts");
  app.add_flag("--thread-time", thread_time, "Count this thread's CPU time, on a busy machine");
  app.allow_extras();
  CLI11_PARSE(app, argc, argv);

  std::vector<std::string> extras = app.remaining();
  std::vector<char*> arguments{argv[0]};
  for (std::string& extra : extras) arguments.push_back(extra.data());
  int count = static_cast<int>(arguments.size());
  benchmark::Initialize(&count, arguments.data());
  if (benchmark::ReportUnrecognizedArguments(count, arguments.data())) return 2;

  const Device device = device_name == "cuda" ? Device::cuda() : Device::cpu();
  const clockid_t clock =
      thread_time && device.is_cpu() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
  const std::vector<Case> cases = make_cases(device.type, layouts, seed);
  const Workbench workbench(device, clock, cases);
  std::vector<Result> results;
  for (const Case& c : cases) {
    const auto measure = [&](benchmark::State& state) {
      results.push_back(workbench.measure(c, state));
      state.counters["score"] = results.back().score();
    };
    benchmark::RegisterBenchmark(full_name(c).c_str(), measure)
        ->Iterations(samples)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  print_report(device.type, results);
  return 0;
}

}  // namespace
}  // namespace stridemesh::bench

int main(int argc, char** argv) {
  try {
    return stridemesh::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "copy_bench: %s\n", error.what());
    return 1;
  }
}
