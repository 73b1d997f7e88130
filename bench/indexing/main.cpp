// Times indexing beside a memcpy of the selected bytes. docs/indexing.md has the method.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <functional>
#include <random>

#include <CLI/CLI.hpp>
#include <omp.h>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/indexing/indexing.h>

#include "../copy/cuda/memcpy.h"

namespace stridemesh::bench {
namespace {

using Ints = std::vector<std::int64_t>;

enum class Op : std::uint8_t { get, put, add };

struct Case {
  const char* name;
  Op op;
  bool picks_columns;
  int skew;  ///< An id is floor(size * u ** skew), for a uniform u.
  double gpu_goal;
};

constexpr std::array kCases{
    Case{"W[i]", Op::get, false, 1, 0.95}, Case{"W[i] = G", Op::put, false, 1, 0.85},
    Case{"W[i] += G", Op::add, false, 1, 0.55}, Case{"W[i] += G, skewed", Op::add, false, 6, 0.50},
    Case{"X[:, j]", Op::get, true, 1, 0.50}};

/// Small integers, whose sums are exact in float32.
DenseTensor random_matrix(std::mt19937_64& random, const Dims& shape, DType dtype, Device device) {
  const DenseTensor bytes = empty(shape, DType::int8);
  std::generate_n(bytes.data<std::int8_t>(), bytes.numel(), [&] { return random() % 15 - 7; });
  return to(to(bytes, device), dtype);
}

class Workload {
 public:
  Workload(const Case& c, Device device) : case_(c), dim_(c.picks_columns ? 1 : 0) {
    const std::int64_t side = device.is_cpu() ? 5792 : 16384;
    Dims shape = c.picks_columns ? Dims{side, side} : Dims{device.is_cpu() ? 16384 : 131072, 4096};
    const DType dtype = c.picks_columns ? DType::float32 : DType::bfloat16;
    std::mt19937_64 random;
    std::uniform_real_distribution<double> uniform;
    table_ = random_matrix(random, shape, dtype, device);
    ids_.resize(shape[dim_] / 2);
    for (std::int64_t& id : ids_) {
      id = static_cast<std::int64_t>(static_cast<double>(shape[dim_]) *
                                     std::pow(uniform(random), c.skew));
    }
    index_.assign(dim_, Slice());
    index_.emplace_back(to(from_vector(ids_), device));
    shape[dim_] = std::ssize(ids_);
    rows_ = random_matrix(random, shape, dtype, device);
    spare_ = zeros_like(rows_);
  }

  DenseTensor run() const {
    if (case_.op == Op::get) return index_get(table_, index_);
    return index_put_(table_, index_, rows_, case_.op == Op::add);
  }

  void run_floor() const {
    if (!table_.device().is_cpu()) {
      return cuda_memcpy(spare_.raw_data(), table_.raw_data(), spare_.nbytes());
    }
    std::memcpy(spare_.raw_data(), table_.raw_data(), spare_.nbytes());
  }

  /// Compares some lines across the indexed dim with a plain loop.
  void check() const {
    const auto sample = [&](const DenseTensor& x) {
      return to_vector<float>(slice(transpose(x, 0, dim_), 1, Slice({}, {}, 255)));
    };
    std::vector<float> table = sample(table_);
    std::vector<float> rows = sample(rows_);
    const std::size_t width = rows.size() / ids_.size();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      float& entry = table[ids_[i / width] * width + i % width];
      if (case_.op == Op::get) rows[i] = entry;
      entry = case_.op == Op::add ? entry + rows[i] : rows[i];
    }
    const DenseTensor expected = from_vector(case_.op == Op::get ? rows : table);
    if (sample(run()) != to_vector<float>(to(expected, table_.dtype()))) {
      detail::fail<Error>(case_.name, "the result is wrong");
    }
  }

 private:
  Case case_;
  int dim_;
  Ints ids_;
  AdvancedIndices<DenseTensor> index_;
  DenseTensor table_;
  DenseTensor rows_;
  DenseTensor spare_;
};

double seconds(Device device, clockid_t clock, const std::function<void()>& work) {
  const auto now = [&] {
    synchronize(device);
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  const int calls = device.is_cpu() ? 1 : 10;  // A queue of calls hides the cost of a launch.
  const double start = now();
  for (int i = 0; i < calls; ++i) work();
  return (now() - start) / calls;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void report(const Case& c, Device device, clockid_t clock, int samples) {
  const Workload workload(c, device);
  workload.check();
  workload.run_floor();
  std::vector<double> floors;
  std::vector<double> checked;
  std::vector<double> unchecked;
  for (int i = 0; i < samples; ++i) {
    floors.push_back(seconds(device, clock, [&] { workload.run_floor(); }));
    checked.push_back(seconds(device, clock, [&] { workload.run(); }));
    const UncheckedIndices no_wait;
    unchecked.push_back(seconds(device, clock, [&] { workload.run(); }));
  }
  std::printf("%-20s %8.2f %6.2f %10.2f %9.2f\n", c.name, 1e3 * median(checked),
              median(floors) / median(checked), median(floors) / median(unchecked), c.gpu_goal);
}

int run(int argc, char** argv) {
  std::string device_name = "cpu";
  bool thread_time = false;
  int samples = 9;
  CLI::App app("Indexing beside a memcpy of the selected bytes, on one thread or one GPU.");
  app.option_defaults()->always_capture_default();
  app.add_option("--device", device_name, "Where to run")->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--samples", samples, "Timings of each case")->check(CLI::PositiveNumber);
  app.add_flag("--thread-time", thread_time, "Count this thread's CPU time, on a busy machine");
  CLI11_PARSE(app, argc, argv);

  const Device device = device_name == "cuda" ? Device::cuda() : Device::cpu();
  omp_set_num_threads(1);
  std::printf("%-20s %8s %6s %10s %9s\n", "case", "ms", "score", "unchecked", "GPU goal");
  for (const Case& c : kCases) {
    report(c, device, thread_time && device.is_cpu() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC,
           samples);
  }
  return 0;
}

}  // namespace
}  // namespace stridemesh::bench

int main(int argc, char** argv) {
  try {
    return stridemesh::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "index_bench: %s\n", error.what());
    return 1;
  }
}
